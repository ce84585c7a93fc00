"""The main module of a worker process, which translates constraints and test-compiles them.

llguidance's limits bound neither its time nor its memory: a grammar of 9 kB can keep it busy for
many seconds, and only a process can be stopped in native code. A matcher cannot leave its process,
so the worker returns the Lark text, which is then known to be safe to compile.

It imports neither numpy nor pydantic, so that it starts quickly.
"""

import logging
import os
import resource
import signal
import sys
from contextlib import suppress
from functools import cache
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from llguidance import LLTokenizer, TokenizerWrapper

from headstart.constraints.grammars import Grammar, translate
from headstart.constraints.matching import compile_grammar
from headstart.constraints.spec import ConstraintSpec
from headstart.constraints.stack import MAX_STACK_BYTES
from headstart.constraints.worker_pool import Job, Reply, SpecialTokens
from headstart.errors import RequestError


class _ByteVocabulary:
    """A model's special tokens, which a Lark grammar can name, and then a token for each byte.

    It stands in for the real vocabulary, which is slow to load. The work that depends on that is
    the work of a mask, which llguidance does bound.
    """

    bos_token_id = None

    def __init__(self, special: SpecialTokens) -> None:
        self._first_byte, spellings = special.vocab_size, dict(special.spellings)
        self.tokens = [spellings.get(token, b"") for token in range(special.vocab_size)]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self.eos_token_id, self.special_token_ids = special.end_tokens[0], list(spellings)

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def main(connection: Connection) -> None:
    """Answer jobs until the other end closes."""
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logging.getLogger().addHandler(QueueHandler(records))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, wherever it is
    while True:
        job: Job = connection.recv()
        tokenizer = _tokenizer(job.special_tokens)
        peak_before = _peak_bytes()
        _limit_memory(job.max_bytes + MAX_STACK_BYTES)
        signal.setitimer(signal.ITIMER_PROF, job.max_seconds)
        result: Grammar | RequestError
        try:
            result = _checked_grammar(job.spec, tokenizer)
        except RequestError as error:
            result = error
        except MemoryError:
            os.abort()  # as llguidance does
        signal.setitimer(signal.ITIMER_PROF, 0)
        logged, peak = [records.get() for _ in range(records.qsize())], _peak_bytes()
        connection.send(Reply(result, logged, peak, peak - peak_before))


def _checked_grammar(spec: ConstraintSpec, tokenizer: LLTokenizer) -> Grammar:
    grammar = translate(spec)
    if spec.may_pad and grammar.padded:
        # If the output could open with a space of its own, the two could not be told apart.
        if not grammar.is_json:
            matcher = compile_grammar(grammar, tokenizer).matcher
            if matcher.validate_tokens(tokenizer.tokenize_str(" ")):
                return grammar._replace(padded=None)
        grammar = grammar.padded
    compile_grammar(grammar, tokenizer)
    return grammar._replace(padded=None)


@cache
def _tokenizer(special: SpecialTokens) -> LLTokenizer:
    wrapper = TokenizerWrapper(_ByteVocabulary(special))
    return LLTokenizer(wrapper, eos_token=list(special.end_tokens), slices=[])


def _peak_bytes() -> int:
    """Of this process alone, whereas getrusage starts from its parent's peak. 0 without /proc."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return 0


def _limit_memory(num_bytes: int) -> None:
    with suppress(ValueError):  # the system's own limit is lower
        resource.setrlimit(resource.RLIMIT_DATA, (num_bytes, num_bytes))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])))
