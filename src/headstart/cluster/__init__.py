"""Copies of a model as Ray actors, behind the interface of one engine."""
