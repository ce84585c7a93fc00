"""Measuring speed, against the machine's own limits."""
