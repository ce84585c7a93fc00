"""On PYTHONPATH, this stops every Python process from reaching out, and notes that it tried."""

import os
import sys

_OWN = {None, "", "localhost", "127.0.0.1", "::1", os.uname().nodename}


def _guard(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in _OWN:
        with open(os.environ["REFUSED_HOSTS"], "a") as log:  # noqa: PTH123
            print(host, sys.argv[0], file=log)
        raise ConnectionRefusedError(host)


sys.addaudithook(_guard)
