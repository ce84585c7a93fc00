"""The `torch` backend: Triton kernels and CUDA graphs on a GPU, and torch's operators on a CPU."""
