"""Serves a request that offers another protocol, as Java's do with h2c, as plain HTTP."""

from contextlib import suppress

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class NeverUpgrading(HttpToolsProtocol):
    """httptools skips the body of such a request, so that is parsed again without its offer."""

    _plain_head = b""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            data = self._parse(data)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            version = self.parser.get_http_version().encode()
            start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
            fields = (b"%b: %b" % each for each in self.headers if each[0] != b"upgrade")
            self._plain_head = b"\r\n".join([start, *fields, b"", b""])
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP/1.1.")
        except httptools.HttpParserUpgrade as stop:
            # After `Connection: close`, the old parser would take nothing more.
            self.parser = httptools.HttpRequestParser(self)
            with suppress(AttributeError):  # as uvicorn does, where httptools has it
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            head, self._plain_head = self._plain_head, b""
            return head and head + data[stop.args[0] :]  # a CONNECT has none
        return b""
