"""Reads TorchServe's and DJL Serving's model folders and archives, without running their code.

opening.py is the entry point. It gives a Deployment: a checkpoint, settings and a handler.
"""
