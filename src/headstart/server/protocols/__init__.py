"""The HTTP APIs. Each only translates to and from the engine's requests and outputs."""
