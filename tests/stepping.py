"""For tests that step the engine themselves, or watch or steer its steps."""

import itertools

from headstart.backends.cpu.backend import CpuBackend


def record_steps(monkeypatch):
    """A list that gets the batch of each step from now on."""
    batches, step = [], CpuBackend.step
    monkeypatch.setattr(CpuBackend, "step", lambda *a: (batches.append(a[1]), step(*a)))
    return batches


class ScriptedBudget:
    def __init__(self, sizes):
        self.sizes = itertools.cycle(sizes)

    def prompt_tokens(self, streams):
        return next(self.sizes)

    def record(self, tokens, seconds):
        pass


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
