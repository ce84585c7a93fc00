"""The step loop: continuous batching of many requests over one backend."""
