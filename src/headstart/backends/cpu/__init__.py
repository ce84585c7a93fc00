"""The decoder on our own vector kernels."""
