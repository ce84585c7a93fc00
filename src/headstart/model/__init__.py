"""The model, independent of any backend: its config, its weights and one decoder for all families.

Start with families.py, which describes each architecture, and decoder.py, the forward pass.
"""
