"""Backends run the model: each owns the weights and the KV cache, and executes one batch at a time.

base.py is the interface that the engine uses, and choice.py picks an implementation.
"""
