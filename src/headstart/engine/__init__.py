"""The scheduler, the KV cache manager and the step loop, over one backend."""
