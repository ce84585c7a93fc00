"""The inference routes of TorchServe and DJL Serving, which are nearly the same."""
