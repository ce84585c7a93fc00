"""The `xla` backend, for TPUs and Neuron: JAX compiles a few fixed shapes at startup."""
