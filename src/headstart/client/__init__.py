"""How callers on other threads and event loops submit requests to an engine."""
