"""The `cpu` backend: the decoder on the C++ kernels in csrc/."""
