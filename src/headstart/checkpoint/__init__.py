"""Finding a checkpoint and reading its files. Nothing in one is ever run."""
