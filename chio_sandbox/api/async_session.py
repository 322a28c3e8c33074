"""Sessions for asyncio. Each call waits in a thread of its own, since the loop's pool has only a few."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack

from chio_sandbox.admin.joining import Line
from chio_sandbox.api.arguments import Path
from chio_sandbox.api.command import CompletedCommand
from chio_sandbox.api.session import CompletionArguments, Session, Words
from chio_sandbox.api.typecheck import checked
from chio_sandbox.errors import InputError

_Result = TypeVar("_Result")


@checked
class AsyncSession:
    """Get one with `async_session()`. What needs no waiting, such as `run_id` and `denied`, is as in a Session."""

    def __init__(self, opening: Callable[[], Session]) -> None:
        self._opening = opening
        self._opened: Future[Session] | None = None

    @property
    def sync(self) -> Session:
        if not (self._opened and self._opened.done()):
            raise InputError("the session is not open", "use it with 'async with', or await its open()")
        return self._opened.result()

    async def open(self) -> Self:
        self._opened = self._opened or _in_thread(self._opening)
        try:
            await _result(self._opened)
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        def close(opened: Future[Session]) -> None:
            if not opened.exception():
                opened.result().close()

        if opened := self._opened:
            await _result(_in_thread(lambda: close(opened)))

    async def run(self, command: Words, **options: Unpack[CompletionArguments]) -> CompletedCommand:
        """Cancelling it ends all that the command has started."""
        return await self._cancellable(lambda line: self.sync._run(line, command, options))

    async def read_file(self, path: Path, *, limit: int | None = None) -> bytes:
        return await self._cancellable(lambda line: self.sync._transfer(line, path, None, limit))

    async def write_file(self, path: Path, data: bytes | str) -> None:
        await self._cancellable(lambda line: self.sync._transfer(line, path, data, None))

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "start":
            raise AttributeError(name)
        return getattr(self.sync, name)

    async def _cancellable(self, work: Callable[[Line], _Result]) -> _Result:
        line = self.sync._line()
        outcome = _in_thread(lambda: work(line))
        try:
            return await _result(outcome)
        except BaseException:
            line.kill()
            with suppress(Exception):
                await _result(outcome)
            raise


def _in_thread(work: Callable[[], _Result]) -> Future[_Result]:
    def settle() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    outcome: Future[_Result] = Future()
    outcome.set_running_or_notify_cancel()  # so a cancelled wait leaves it be
    threading.Thread(target=settle, daemon=True).start()
    return outcome


async def _result(outcome: Future[_Result]) -> _Result:
    import asyncio  # it is slow to load, and most programs have no need of it

    return await asyncio.wrap_future(outcome)
