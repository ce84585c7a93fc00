"""Takes one input through its model's hooks and handler."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from itertools import chain
from typing import Any

from starlette.responses import Response

from headstart.deployment.base import Behaviour
from headstart.server.ledger import Reservation
from headstart.server.protocols import lora
from headstart.server.protocols.handlers.base import Answer, Call
from headstart.server.protocols.handlers.table import HANDLERS
from headstart.server.protocols.output_limits import check_logprobs
from headstart.server.protocols.predictions import errors
from headstart.server.protocols.responses import Chunked, Deferred
from headstart.server.protocols.slices import sliced_response
from headstart.server.served_model import ServedModel


class Prediction:
    def __init__(
        self,
        served: ServedModel,
        behaviour: Behaviour,
        api_key: str,
        reservation: Reservation,
        max_body: int,
    ) -> None:
        self.served, self.behaviour, self._reservation = served, behaviour, reservation
        # The seed is drawn here, on the event loop, so that seeds go out in order of arrival.
        self._call = Call(
            served, behaviour, "", served.next_seed(), api_key, reservation.observe, max_body
        )
        self.requests = self._call.requests  # filled by `prepare`
        self._hooks = served.plugins.hooks()
        self._answer: Answer

    async def prepare(
        self, body: bytes, headers: Mapping[str, str], read: Callable[[object], Any]
    ) -> None:
        """`read` turns the body, or what a plugin made of it, into the handler's content."""

        def translate() -> Answer:
            lora.check_headers(headers)
            hooked = self._hooks.parse_request(body, headers, self.served.name)
            self._call.content = read(body if hooked is None else hooked)
            answer = HANDLERS[self.behaviour.handler](self._call)
            check_logprobs(self.requests)
            return answer

        self._answer = await self.served.client.prepare(translate)

    def response(self) -> Response:
        framing = self._answer.framing
        self._call.streams = framing.streams
        if framing.streams:
            return Chunked(self._chunks(), framing.media_type, self.failure)

        async def whole() -> Response:
            try:
                encoded = chain(*[framing.encode(part) async for part in self.parts()])
                return await sliced_response(encoded, framing.media_type, self._reservation)
            except Exception as error:
                return self.failure(error)

        return Deferred(whole)

    def failure(self, error: Exception) -> Response:
        return errors.refuse(errors.of_handler(error, self.behaviour.protocol))

    async def parts(self) -> AsyncGenerator[Any]:
        async with aclosing(self._answer.parts) as parts:
            async for part in parts:
                if (formatted := self._hooks.format_reply(part)) is not None:
                    yield formatted

    async def _chunks(self) -> AsyncGenerator[bytes]:
        framing, begun = self._answer.framing, False
        try:
            async with aclosing(self.parts()) as parts:
                async for part in parts:
                    yield b"".join(framing.encode(part))
                    begun = True
        except Exception as error:
            if not begun:
                raise
            usual = errors.of_handler(error, self.behaviour.protocol)
            last_words = self._answer.last_words
            reason = usual.get("error", usual["message"])
            yield b"".join(framing.encode(last_words | {"error": reason} if last_words else usual))
