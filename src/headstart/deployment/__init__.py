"""What TorchServe's and DJL Serving's files ask for, in our terms. No code in them is ever run."""
