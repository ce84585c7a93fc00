"""Built-in replacements for TorchServe's and DJL Serving's handlers: one for each shape of body."""
