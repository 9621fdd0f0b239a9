"""The Ray actor between the workers and the command. It is alone here, so that its process starts quickly."""

import asyncio
from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._messages: list[tuple[str, Any]] = []
        self._stop = asyncio.Event()
        self._announced = asyncio.Event()

    async def post(self, kind: str, content: Any) -> None:
        self._messages.append((kind, content))

    async def collect(self, stop: bool) -> list[tuple[str, Any]]:
        if stop:
            self._stop.set()
        messages, self._messages = self._messages, []
        return messages

    async def stop_requested(self) -> None:
        """Returns once the command asks the workers to stop."""
        await self._stop.wait()

    async def announce(self, address: tuple[str, int]) -> None:
        self._address = address
        self._announced.set()

    async def meeting_place(self) -> tuple[str, int]:
        """Returns once rank 0 has announced it."""
        await self._announced.wait()
        return self._address
