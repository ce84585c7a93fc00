"""Turns prompts and options into requests, and rows of logits into outputs."""
