"""Lets `python -m headstart` run the command line, as torchrun needs."""

from headstart.cli import main

main()
