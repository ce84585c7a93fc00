"""For tests that step the engine themselves."""

import itertools


class ScriptedBudget:
    def __init__(self, sizes):
        self.sizes = itertools.cycle(sizes)

    def prompt_tokens(self, streams):
        return next(self.sizes)

    def record(self, tokens, seconds):
        pass
