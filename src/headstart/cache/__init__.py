"""The prefix cache: which page of KV holds what, in memory and on disk. Pages are opaque bytes."""
