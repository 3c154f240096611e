"""The inbox: hands batches to whatever stores them, then sends receipts and acks."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

import msgspec
import nats.errors

from tidings.broker import subjects
from tidings.broker.client import publish_command
from tidings.broker.connection import Broker
from tidings.broker.receipts import CatalogReceipt, Outcome, Receipt, Receipts, read_message_id
from tidings.errors import Unavailable
from tidings.inbox.puller import Incoming, Puller
from tidings.keys import new_id
from tidings.runtime.loops import Loop

_NAK = b'-NAK {"delay": 2000000000}'
_REFUSED = (Outcome.REJECTED, Outcome.BLOCKED)
_RECEIPTS_PER_MESSAGE = 500


class Answer(msgspec.Struct, gc=False):
    sender: str | None
    """Who gets the receipt, if the message says who sent it."""
    outcome: Outcome
    reason: str | None = None
    catalog: CatalogReceipt | None = None
    """If the message announced a catalog."""


Store = Callable[[Sequence[Incoming]], Awaitable[Sequence[Answer]]]
"""Commits a batch and answers each message, in order. It raises only if it can commit nothing."""


class Inbox:
    def __init__(self, broker: Broker, stream: str, store: Store, *, batch_size: int) -> None:
        self._broker = broker
        self.stream = stream
        self._store = store
        self.loop = Loop("inbox", self.run_once, interval=0.5, finish=self._finish)
        self.puller = Puller(broker, stream, broker.service, batch_size, self.loop.wake)
        broker.wake_on_connect(self.loop)

    async def run_once(self) -> None:
        try:
            if batch := await self.puller.take():
                await self._receive(batch)
        except nats.errors.Error as error:
            raise Unavailable(f"NATS: {error}") from error

    async def _finish(self) -> None:
        """What was pulled would otherwise wait out its ack time, and hold up its successors."""
        if batch := await self.puller.take_last():
            await self._receive(batch)

    async def _receive(self, batch: list[Incoming]) -> None:
        try:
            answers = await self._store(batch)
        except Exception:
            await self._broker.client.send([publish_command(m.reply, _NAK) for m in batch])
            raise
        await self._send_receipts(batch, answers)
        # An early message is acked too. Its sender keeps it, and it takes no slot of the consumer.
        await self._broker.client.send(
            [
                publish_command(message.reply, b"+TERM" if answer.outcome in _REFUSED else b"+ACK")
                for message, answer in zip(batch, answers, strict=True)
            ]
        )

    async def _send_receipts(self, batch: list[Incoming], answers: Sequence[Answer]) -> None:
        by_sender: dict[str, Receipts] = defaultdict(Receipts)
        for message, answer in zip(batch, answers, strict=True):
            if (sender := answer.sender) is None:
                continue
            receipts = by_sender[sender]
            if answer.catalog:
                receipts.catalogs.append(answer.catalog)
            elif sent := read_message_id(message.headers.get(subjects.MESSAGE_ID_HEADER, "")):
                receipts.events.append(Receipt(*sent, answer.outcome, answer.reason))
            if len(receipts.events) == _RECEIPTS_PER_MESSAGE:
                await self._send(sender, by_sender.pop(sender))
        for sender, receipts in by_sender.items():
            if receipts.events or receipts.catalogs:
                await self._send(sender, receipts)

    async def _send(self, sender: str, receipts: Receipts) -> None:
        await self._broker.client.publish(
            subjects.receipts(sender, self._broker.service),
            msgspec.json.encode(receipts),
            headers={subjects.MESSAGE_ID_HEADER: str(new_id())},
        )
