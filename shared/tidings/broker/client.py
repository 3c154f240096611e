"""nats-py's client, made to outlast odd input, and to handle a batch without work per message.

This is the only place that leans on nats-py's private methods.
"""

import asyncio
from collections.abc import Callable, Sequence

from nats.aio.client import Client
from nats.aio.subscription import Subscription

Handler = Callable[[bytes, bytes, bytes, bytes], None]
"""Takes a message's subject, reply subject, header block and body."""


def header_block(headers: dict[str, str]) -> bytes:
    """Nothing is escaped: names and values must be our own."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"NATS/1.0\r\n{lines}\r\n".encode()


def read_headers(block: bytes) -> dict[str, str]:
    lines = [line.partition(":") for line in block.decode(errors="replace").split("\r\n")]
    return {name: value.strip() for name, colon, value in lines if colon}


def publish_command(subject: str, body: bytes, reply: str = "", headers: bytes = b"") -> bytes:
    if not headers:
        return b"PUB %b %d\r\n%b\r\n" % (f"{subject} {reply}".encode(), len(body), body)
    sizes = f"HPUB {subject} {reply} {len(headers)} {len(headers) + len(body)}\r\n"
    return b"".join([sizes.encode(), headers, body, b"\r\n"])


class BatchClient(Client):
    def __init__(self) -> None:
        super().__init__()
        self._handlers: dict[int, Handler] = {}

    async def send(self, commands: Sequence[bytes]) -> None:
        await self._send_command(b"".join(commands))
        if self._flush_queue is not None and self._flush_queue.empty():
            await self._flush_pending()

    async def handle(self, subject: str, handler: Handler, queue: str = "") -> Subscription:
        """Subscribes a handler that the read loop itself calls, with bytes. In nats-py's own way,
        a subject that is not UTF-8 or a cut-off header ends that loop."""
        subscription = await self.subscribe(subject, queue)
        self._handlers[subscription._id] = handler
        return subscription

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        """nats-py first sends all that is buffered, however long the server has stopped reading."""
        try:
            async with asyncio.timeout(1):
                await super()._close(status, do_cbs)
        except (OSError, RuntimeError):
            if writer := getattr(self._transport, "_io_writer", None):
                writer.transport.abort()
            for subscription in self._subs.values():
                subscription._stop_processing()

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        if handler := self._handlers.get(sid):
            handler(subject, reply, headers or b"", data)
        else:
            await super()._process_msg(sid, subject, reply, data, headers)
