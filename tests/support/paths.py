"""Folders of the repository, for tests that read its files or put them on PYTHONPATH."""

from pathlib import Path

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
