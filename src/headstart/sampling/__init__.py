"""From logits to tokens and their probabilities."""
