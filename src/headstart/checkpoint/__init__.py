"""Finds a checkpoint and reads its files, in any layout. No code in a checkpoint is ever run.

locate.py turns a model's name into a path, and layouts.py opens that path as a Checkpoint.
"""
