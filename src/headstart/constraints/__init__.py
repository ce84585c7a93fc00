"""Limits what a model may say, with llguidance: schemas, regexes, choices, grammars and calls."""
