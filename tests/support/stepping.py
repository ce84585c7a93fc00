"""For tests that step the engine themselves, or watch or steer its steps."""

import itertools

from headstart.backends.cpu.backend import CpuBackend
from headstart.engine.engine import Engine
from headstart.engine.kv_cache_manager import KVCacheManager


def record_steps(monkeypatch):
    """A list that gets the batch of each step from now on."""
    batches, step = [], CpuBackend.step
    monkeypatch.setattr(CpuBackend, "step", lambda *a: (batches.append(a[1]), step(*a)))
    return batches


class ScriptedBudget:
    """Each step reads the next of `sizes` prompt tokens, and goes to disk twice at most."""

    def __init__(self, sizes):
        self.sizes = itertools.cycle(sizes)

    def allow(self, streams, *, background):
        self.tokens, self.reads = next(self.sizes), 2
        return self

    def has_time(self):
        self.reads -= 1
        return self.reads >= 0

    def grant(self, request):
        count = min(request.pending, self.tokens)
        self.tokens -= count
        return count

    def record(self, work, seconds):
        pass


def scripted_engine(backend, chunks, max_batch=256, prefix_cache=True, **options):
    kv_cache = KVCacheManager(backend, prefix_cache=prefix_cache, **options)
    return Engine(backend, kv_cache, ScriptedBudget(chunks), max_batch)


def reciting(script):
    """A logits processor that has the model write these tokens, wherever they are allowed."""

    class Reciting:
        def __init__(self):
            self.left = list(script)

        def __call__(self, token_ids, logits):
            if self.left:
                logits[self.left.pop(0)] += 1000
            return logits

    return Reciting
