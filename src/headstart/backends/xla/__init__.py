"""The `xla` backend: a few shapes, compiled by JAX before the first request."""
