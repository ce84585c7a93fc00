"""Loads a model: from a checkpoint and settings to a backend, an input processor and an engine."""
