"""What only TorchServe has: a model store, a management API, its own keys and metrics."""
