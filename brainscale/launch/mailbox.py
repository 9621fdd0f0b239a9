"""The actor between the ranks and the command. It stands apart so that its process imports no Ray Train."""

import asyncio
from contextlib import suppress


class Mailbox:
    """Carries the ranks' messages. Ray Train's own reports would hold up every step."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._stop = asyncio.Event()
        self._announced = asyncio.Event()
        self._arrived: set[int] = set()
        self._complete = asyncio.Event()

    async def post(self, message: bytes) -> None:
        self._messages.append(message)

    async def collect(self, stop: bool) -> list[bytes]:
        if stop:
            self._stop.set()
        messages, self._messages = self._messages, []
        return messages

    async def stop_requested(self) -> None:
        """Returns once the command asks the workers to stop."""
        await self._stop.wait()

    async def arrive(self, rank: int, size: int, seconds: float) -> list[int]:
        """Waits for the other ranks, and returns those that have not arrived in time."""
        self._arrived.add(rank)
        if len(self._arrived) == size:
            self._complete.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._complete.wait(), seconds)
        return sorted(set(range(size)) - self._arrived)

    async def announce(self, address: tuple[str, int]) -> None:
        self._address = address
        self._announced.set()

    async def meeting_place(self) -> tuple[str, int]:
        """Returns once rank 0 has announced it."""
        await self._announced.wait()
        return self._address
