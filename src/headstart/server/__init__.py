"""The HTTP server: middleware, protocols and the models that they serve."""
