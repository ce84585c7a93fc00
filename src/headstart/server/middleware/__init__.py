"""ASGI middleware for the requests of every protocol. stack.py gives the order."""
