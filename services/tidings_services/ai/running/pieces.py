"""Coalesces a model's many small chunks into pieces that are worth a transaction each."""

import asyncio
from contextlib import suppress

_PIECE_SECONDS = 0.1
_PIECE_CHARACTERS = 4096


class Pieces:
    def __init__(self) -> None:
        self._text = ""
        self._closed = False
        self._begun = asyncio.Event()
        self._full = asyncio.Event()

    def write(self, text: str) -> None:
        self._text += text
        self._announce()

    def close(self, _task: object = None) -> None:
        self._closed = True
        self._announce()

    async def next(self) -> str:
        """Waits for text, then briefly for more, whether or not any comes. Empty at the end."""
        await self._begun.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_PIECE_SECONDS):
                await self._full.wait()
        piece, self._text = self._text[:_PIECE_CHARACTERS], self._text[_PIECE_CHARACTERS:]
        self._begun.clear()
        self._full.clear()
        self._announce()
        return piece

    def _announce(self) -> None:
        if self._closed or self._text:
            self._begun.set()
        if self._closed or len(self._text) >= _PIECE_CHARACTERS:
            self._full.set()
