"""Shortens a long text to the parts that a question needs. It has no threads and runs no model."""
