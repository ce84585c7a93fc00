"""A user's own functions, in a module that other processes can import quickly."""

import sys
import time

import numpy as np


def by_head(queries, keys, layer, kv_head):
    return np.sin(np.arange(len(keys)) * (1 + kv_head))


def slowly(token_ids, logits):
    time.sleep(0.01)
    return logits


def failing(token_ids, logits):
    raise LookupError("only for the log")


def hanging(token_ids, logits):
    print("hanging", file=sys.stderr, flush=True)
    time.sleep(3600)


def broken(queries, keys, layer, kv_head):
    raise OSError(__file__)
