"""Tensor parallelism for the `cpu` and `torch` backends, with a process for each rank.

Rank 0 is the engine's process. It sends each backend call to the workers, and runs it itself.
"""
