"""Built-in stand-ins for the old servers' handlers. Each only translates."""
