"""Encoders: models of BERT's kind, which embed a text or score a pair of texts."""
