"""Separates tool calls from prose as a reply streams, in the Hermes and Llama 3 formats.

A call is a JSON object that names an offered function. It follows <tool_call>, or another call, or
opens the reply. Whatever turns out not to be one is passed on as prose, without the tags of calls
and results. A call that is cut off before its arguments is left out. A <think> block holds no
calls, and is passed on unchanged.
"""

import json
import re
import uuid
from collections.abc import Callable, Collection

from headstart.text.conversation import Conversation
from headstart.text.detokenizer import unfinished_match
from headstart.text.tools import (
    CLOSING_RESULT,
    CLOSING_TAG,
    CLOSING_THOUGHT,
    OPENING_RESULT,
    OPENING_TAG,
    OPENING_THOUGHT,
    CallFormat,
    ToolCall,
    join_calls,
)

_TAGS = OPENING_TAG, CLOSING_TAG, OPENING_RESULT, CLOSING_RESULT, OPENING_THOUGHT
_ANY_TAG = re.compile("|".join(_TAGS))
_BEFORE_CALL = re.compile(rf"(?P<space>\s*)(?P<tag>{OPENING_TAG}\s*)?")
_NAME = r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]*)"'
_NAMED = re.compile(_NAME)
_UP_TO_ARGUMENTS = re.compile(_NAME + r'\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NO_CALL = re.compile(r'[^{]|\{\s*(?:[^\s"]|"(?!(?:name|type|arguments|parameters)")[^"]*")')
# Models often leave a comma or a bracket too many at the end of a call.
_AFTER_CALL = re.compile(rf"""[\s,;"')\]}}]*(?:{CLOSING_TAG}[\s,;]*)?""")


def parser_for(
    conversation: Conversation, form: CallFormat, prompt_end: str, *, is_constrained: bool
) -> "CallParser | None":
    """The parser for a reply, if it needs one. `prompt_end` is the prompt's last few tokens."""
    thinking = not (is_constrained or conversation.must_call) and _starts_in_thought(
        conversation, prompt_end
    )
    if names := {function.name for function in conversation.functions}:
        several, only = conversation.may_call_several, form if is_constrained else None
        return CallParser(names, several=several, only=only, thinking=thinking)
    if not is_constrained and (names := conversation.known_names):
        return CallParser(names, several=True, thinking=thinking, discard=True)
    return None


def _starts_in_thought(conversation: Conversation, prompt_end: str) -> bool:
    """Some templates open the <think> block themselves, and so may a message to be continued."""
    if conversation.continue_final_message:
        begun = str(conversation.messages[-1].get("content"))
        return begun.rfind(OPENING_THOUGHT) > begun.rfind(CLOSING_THOUGHT)
    return prompt_end.rstrip().endswith(OPENING_THOUGHT)


class CallParser:
    """A state machine that splits one reply's text into prose and tool calls.

    Each `_read_*` method is a state. It returns whether the next state should run at once.

    Where the output is itself JSON, `only` is the one format in which an object counts as a call.
    With `thinking`, the reply starts inside a <think> block. With `discard`, no call is allowed,
    and one in tags is left out.
    """

    def __init__(
        self,
        names: Collection[str],
        *,
        several: bool,
        only: CallFormat | None = None,
        thinking: bool = False,
        discard: bool = False,
    ) -> None:
        self._names, self._several, self._only, self._discard = names, several, only, discard
        self._state: Callable[[bool], bool] = self._read_thought if thinking else self._read_prose
        self._unread, self._prose = "", ""
        self._deltas: list[ToolCall] = []
        self._nesting = _Nesting()
        self._in_prose = discard  # where only a tag can open a call
        self.calls = 0
        self.finished = False  # the one call that was allowed is complete

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and not self._discard and self._state != self._read_arguments

    def needs(self, special_token: bytes) -> bool:
        """Whether a special token has to stay in the text, where the others are skipped."""
        return special_token in (OPENING_THOUGHT.encode(), CLOSING_THOUGHT.encode())

    def push(self, text: str, *, last: bool) -> tuple[str, list[ToolCall]]:
        """The prose and the deltas of calls that may now be sent."""
        self._unread += text
        self._prose, self._deltas = "", []
        while not self.finished and self._state(last):
            pass
        return self._prose, [] if self._discard else join_calls(self._deltas)

    def _read_prose(self, last: bool) -> bool:
        text = self._unread
        if not self._in_prose and text.lstrip().startswith("{"):
            return self._enter(self._read_head)
        if self._only and (self._in_prose or text.lstrip()[:1] not in ("", "<")):
            self._emit_prose(len(text))  # the JSON output, in whose strings a tag is only text
            return False
        if not (tag := _ANY_TAG.search(text)):
            # Whitespace is held too, since it is dropped if a call follows.
            end = min(unfinished_match(text, each) for each in _TAGS)
            self._emit_prose(len(text if last else text[:end].rstrip()))
            return False
        before = len(text[: tag.start()].rstrip())
        if tag[0] == OPENING_TAG:
            self._emit_prose(before)
            return self._enter(self._read_head)
        if tag[0] == OPENING_THOUGHT:
            self._emit_prose(tag.end())
            return self._enter(self._read_thought)
        # A stray tag is dropped with the whitespace on its inner side.
        if tag[0] == OPENING_RESULT:
            self._emit_prose(tag.start())
            self._drop(len(tag[0]))
            return self._enter(self._read_space)
        self._emit_prose(before)
        self._drop(tag.end() - before)
        return True

    def _read_space(self, last: bool) -> bool:
        self._unread = self._unread.lstrip()
        return bool(self._unread) and self._enter(self._read_prose)

    def _read_thought(self, last: bool) -> bool:
        text = self._unread
        if CLOSING_THOUGHT in text:
            self._emit_prose(text.index(CLOSING_THOUGHT) + len(CLOSING_THOUGHT))
            return self._enter(self._read_prose)
        self._emit_prose(len(text) if last else unfinished_match(text, CLOSING_THOUGHT))
        return False

    def _read_head(self, last: bool) -> bool:
        lead = _BEFORE_CALL.match(self._unread)
        assert lead
        body = self._unread[lead.end() :]
        named = _NAMED.match(body)
        untagged = self._only and self._only.opening and not lead["tag"]
        if not (untagged or _NO_CALL.match(body)) and (not named or named["name"] in self._names):
            if head := _UP_TO_ARGUMENTS.match(body):
                self._open(head["name"], "", lead.end() + head.end())
                return self._enter(self._read_arguments)
            # In any other order, the object has to be whole before it can be judged.
            end = _Nesting().end_in(body)
            if end is None and not last:
                return False
            if end is None and self._is_cut_off(body, is_tagged=bool(lead["tag"])):
                self._drop(len(self._unread))
                return False
            if end and not self._only and (call := self._whole_call(body[:end])):
                self._open(*call, lead.end() + end)
                return self._end_call()
        if lead["tag"]:
            self._emit_prose(len(lead["space"]))
            self._drop(len(lead["tag"]))
        else:
            self._emit_prose(lead.end() + 1)
        return self._enter(self._read_prose)

    def _read_arguments(self, last: bool) -> bool:
        end = self._nesting.end_in(self._unread)
        if arguments := self._take(end):
            self._deltas.append(ToolCall(index=self.calls - 1, arguments=arguments))
        return end is not None and self._enter(self._read_tail, depth=1)

    def _read_tail(self, last: bool) -> bool:
        end = self._nesting.end_in(self._unread)
        self._take(end)
        return end is not None and self._end_call()

    def _read_after_call(self, last: bool) -> bool:
        after_call = _AFTER_CALL.match(self._unread)
        assert after_call
        if CLOSING_TAG.startswith(self._unread[after_call.end() :]):
            return False
        self._take(after_call.end())
        return self._enter(self._read_prose)

    def _is_cut_off(self, body: str, *, is_tagged: bool) -> bool:
        """Whether this unfinished object was to be a call. Without a tag, it needs a name."""
        if not is_tagged and (self._only or not _NAMED.match(body)):
            return False
        text = "".join(body.split())
        heads = (
            f'{{{kind}"name":"{name}","{key}":'
            for kind in ("", '"type":"function",')
            for name in self._names
            for key in ("arguments", "parameters")
        )
        return any(head.startswith(text) or text.startswith(head) for head in heads) or any(
            text.endswith(f'"name":"{name}"') for name in self._names
        )

    def _whole_call(self, text: str) -> tuple[str, str] | None:
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not isinstance(name, str) or name not in self._names:
            return None
        if not re.search(rf'"name"\s*:\s*"{re.escape(name)}"', text):
            return None  # it is spelt with escapes, so a grammar would not have seen a call
        return name, arguments if isinstance(arguments, str) else json.dumps(arguments)

    def _open(self, name: str, arguments: str, length: int) -> None:
        self._take(length)
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        self._deltas.append(ToolCall(index=self.calls, id=call_id, name=name, arguments=arguments))
        self.calls += 1

    def _end_call(self) -> bool:
        self.finished, self._in_prose = not self._several, False
        return self._enter(self._read_after_call)

    def _enter(self, state: Callable[[bool], bool], depth: int = 0) -> bool:
        self._state, self._nesting = state, _Nesting(depth)
        return True

    def _emit_prose(self, length: int) -> None:
        self._prose += self._take(length)
        self._in_prose |= length > 0

    def _drop(self, length: int) -> None:
        self._take(length)
        self._in_prose = True

    def _take(self, length: int | None) -> str:
        taken = self._unread[:length]
        self._unread = self._unread[len(taken) :]
        return taken


class _Nesting:
    """Follows the braces of a JSON object that arrives in parts."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._quoted, self._escaped = depth, False, False

    def end_in(self, part: str) -> int | None:
        """Where in this part the object ends, if it does."""
        for index, character in enumerate(part):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None
