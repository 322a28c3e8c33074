"""One tool server: starting it, again after a crash, and putting each failure into words.

The session declares no sampling, roots or elicitation, so the SDK refuses a server's own requests.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import mcp_types as types
from httpx2 import ConnectError, ReadError
from mcp import ClientSession
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.methods import parse_server_result
from msgspec import json
from pydantic import BaseModel, ValidationError

from chio_sandbox import __version__
from chio_sandbox.brokers.http.redaction import Redactor
from chio_sandbox.brokers.tools import transports
from chio_sandbox.brokers.tools.credentials import secrets_of
from chio_sandbox.brokers.tools.servers import ToolServer, unusable

_RETRY_SECONDS = 5  # after a failed start, so that a worker can't have the host start programs in a loop
_MAX_PAGES = 100
_RESULT_FIELDS = {"content", "structured_content", "is_error"}
_EMPTY_PAGE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}  # sound in every version

Fields = dict[str, Any]
_Work = Callable[[ClientSession], Awaitable[Fields]]


class ToolFailure(Exception):
    """Why a server gave no result, in words that the worker may see."""

    def __init__(self, server: ToolServer, predicate: str) -> None:
        super().__init__(f"the tool server {server.name} {predicate}")


class _ServerStart:
    def __init__(self) -> None:
        self.clues = transports.Clues()
        self.settled = asyncio.Event()  # from then on it has a session or a failure
        self.session: ClientSession | None = None
        self.failure = ""
        self.retry_at = 0.0


class ToolUpstream:
    """All that it returns has the server's credentials redacted. Each request may raise ToolFailure."""

    def __init__(
        self,
        server: ToolServer,
        variables: Mapping[str, str],
        launcher: socket.socket,
        tell_user: Callable[[str], None],
    ) -> None:
        self._server, self._variables, self._launcher, self._tell_user = server, variables, launcher, tell_user
        self._redactor = Redactor(secrets_of(server, variables))
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_told_of_invalid = False
        self._latest = self._start()

    async def describe(self) -> Fields:
        async def work(session: ClientSession) -> Fields:
            return {"instructions": session.instructions} if session.instructions else {}

        return await self._carry_out(work)

    async def list_tools(self) -> list[Fields]:
        async def work(session: ClientSession) -> Fields:
            return {"tools": await _tools(session)}

        return list((await self._carry_out(work))["tools"])

    async def call(self, tool: str, arguments: Fields, on_progress: Callable[[Fields], None]) -> Fields:
        """Cancelling this cancels the server's work too."""

        async def relay(progress: float, total: float | None, message: str | None) -> None:
            fields = {"progress": progress, "total": total, "message": message and self._redactor.text(message)[:1000]}
            on_progress({name: value for name, value in fields.items() if value is not None})

        async def work(session: ClientSession) -> Fields:
            return _fields(await session.call_tool(tool, arguments, progress_callback=relay), _RESULT_FIELDS)

        return await self._carry_out(work, is_call=True)

    async def close(self) -> None:
        self._latest.clues.ended.set()
        await asyncio.gather(*self._tasks)

    async def _carry_out(self, work: _Work, is_call: bool = False) -> Fields:
        """A call that may have reached the server is never repeated."""
        for _ in range(2):
            with contextlib.suppress(SessionNotFoundError):  # the server had forgotten us, and so did nothing
                return self._redacted(await self._attempt(work, is_call))
        raise ToolFailure(self._server, "forgets each session at once; check its url")

    def _redacted(self, result: Fields) -> Fields:
        try:
            redacted: Fields = self._redactor.value(result)
            size = len(json.encode(redacted))
        except (ValueError, RecursionError):
            raise ToolFailure(self._server, "gave a result that is not JSON") from None
        if size > transports.MAX_RESULT:
            limit = transports.MAX_RESULT >> 20
            raise ToolFailure(self._server, f"gave a result of more than {limit} MiB; ask it for less")
        return redacted

    async def _attempt(self, work: _Work, is_call: bool) -> Fields:
        if (
            self._latest.clues.ended.is_set()
            and self._latest.settled.is_set()
            and time.monotonic() > self._latest.retry_at
        ):
            self._latest = self._start()
        start = self._latest
        await start.settled.wait()
        if start.session is None:
            raise ToolFailure(self._server, start.failure)
        limit = "timeout" if is_call else "start_timeout"
        try:
            async with asyncio.timeout(getattr(self._server, limit)):
                return await work(start.session)
        except SessionNotFoundError:
            start.clues.ended.set()
            raise
        except Exception as error:
            failure = self._explain(error, start.clues, limit)
            if isinstance(error, ConnectionClosedError | TimeoutError):
                self._notify(failure, start.clues)
                failure += ". The call may have taken effect" if is_call else ""
            raise ToolFailure(self._server, failure) from None

    def _start(self) -> _ServerStart:
        start = _ServerStart()
        task = asyncio.create_task(self._run(start))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return start

    async def _run(self, start: _ServerStart) -> None:
        def fail(cause: str) -> None:
            if not start.settled.is_set():
                start.failure, start.retry_at = f"did not start: it {cause}", time.monotonic() + _RETRY_SECONDS
                self._notify(start.failure, start.clues)
                start.settled.set()
            start.clues.ended.set()

        if reason := unusable(self._server, self._variables):
            return fail(f"has no credentials ({reason})")
        us = types.Implementation(name="chio-sandbox", version=__version__)
        try:
            async with (
                transports.connect(self._server, self._variables, self._launcher, start.clues) as streams,
                ClientSession(
                    *streams, client_info=us, validate_tool_results=False, middleware=[self._drop_invalid_tools]
                ) as session,
            ):
                try:
                    async with asyncio.timeout(self._server.start_timeout):
                        await _greet(session)
                except Exception as error:  # here, because leaving the transport can take seconds
                    return fail(self._explain(error, start.clues, "start_timeout"))
                start.session = session
                start.settled.set()
                await start.clues.ended.wait()
        except Exception as error:
            fail(self._explain(error, start.clues, "start_timeout"))
        finally:
            fail("was stopped")  # whatever happens, no request is left waiting

    async def _drop_invalid_tools(self, message: MCPMessage[ClientSession], send: SendNext) -> Fields:
        """The SDK would refuse a whole list for one invalid tool, as would many a worker's client."""
        result, version = await send(message), message.context.protocol_version
        if message.method != "tools/list" or not version or not isinstance(result.get("tools"), list):
            return result
        valid, names = [], []
        for tool in result["tools"]:
            try:
                parse_server_result(message.method, version, {**_EMPTY_PAGE, "tools": [tool]})
                valid.append(tool)
            except ValidationError:
                name = tool.get("name") if isinstance(tool, dict) else None
                names.append(name if isinstance(name, str) else "(no name)")
        if names and not self._has_told_of_invalid:
            self._has_told_of_invalid = True
            self._tell_user(
                f"the tool server {self._server.name} defines tools in a way that is not valid MCP, so these are not "
                f"listed: {self._redactor.text(', '.join(names))[:400]}; update or correct the server"
            )
        return {**result, "tools": valid}

    def _explain(self, error: BaseException, clues: transports.Clues, limit: str) -> str:
        server = self._server
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        is_garbled = isinstance(error, MCPError) and error.code == types.PARSE_ERROR
        if clues.has_broken_message or is_garbled or isinstance(error, ValidationError):
            return "sent something that is not valid MCP"
        if isinstance(error, TimeoutError):
            stray = ", and wrote something that is not MCP" if clues.has_stray_output else ""
            seconds = getattr(server, limit)
            return f"gave no answer in {seconds:g}s{stray}; check it, or raise tools.{server.name}.{limit}"
        if isinstance(error, ConnectionClosedError):
            if server.command:
                return "exited before it answered"
            cause = error.__cause__ or error
            said = cause if isinstance(cause, ConnectError | ReadError) else type(cause).__name__  # our own words
            return f"can't be reached, or cut the connection ({said})"
        if isinstance(error, OSError):
            return f"can't be run ({error.strerror}); correct tools.{server.name}"
        if clues.http_status in (401, 403):
            return f"refused the credentials (HTTP {clues.http_status}); check tools.{server.name}.token_env"
        if clues.http_status and 300 <= clues.http_status < 400:
            return f"redirects elsewhere, which is not followed; correct tools.{server.name}.url"
        if isinstance(error, MCPError):
            status = f" (HTTP {clues.http_status})" if clues.http_status else ""
            return f"reported an error{status}: {self._redactor.text(error.message)[:4000]}"
        return f"gave an answer that can't be used: {self._redactor.text(str(error))[:200]}"

    def _notify(self, failure: str, clues: transports.Clues) -> None:
        """Only the user sees the server's stderr: it may hold secrets that we don't know of."""
        lines = self._redactor.text(clues.stderr.decode(errors="replace")).splitlines()
        last = " | ".join([line.strip() for line in lines if line.strip()][-3:])[-400:]
        self._tell_user(f"the tool server {self._server.name} {failure}" + (f"; it last said: {last}" if last else ""))


async def _greet(session: ClientSession) -> None:
    """The handshake comes first, because some older servers die of any other first request."""
    try:
        await session.initialize()
    except ConnectionClosedError:
        raise
    except MCPError as refusal:
        try:
            await session.discover()
        except MCPError:
            raise refusal from None
        await _tools(session)  # from the list the SDK learns which arguments to repeat in headers


async def _tools(session: ClientSession) -> list[Fields]:
    """Only a missing cursor ends the list. But some servers mean the end by an empty one, and show that when asked."""
    if not (session.server_capabilities and session.server_capabilities.tools):
        return []
    tools: dict[str, Fields] = {}
    cursor: str | None = None
    for _ in range(_MAX_PAGES):
        params, known = None if cursor is None else types.PaginatedRequestParams(cursor=cursor), len(tools)
        try:
            page = await session.list_tools(params=params)
        except MCPError as error:
            if cursor != "" or isinstance(error, ConnectionClosedError | SessionNotFoundError):
                raise
            return [*tools.values()]
        tools |= {tool.name: _fields(tool) for tool in page.tools}
        if page.next_cursor is None or (cursor == "" and len(tools) == known):
            return [*tools.values()]
        cursor = page.next_cursor
    raise ValueError("its list of tools never ends")


def _fields(model: BaseModel, names: set[str] | None = None) -> Fields:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, include=names)
