"""The MCP server that a worker sees. It knows tools and nothing else, so no other request can reach a real server."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from msgspec import UNSET, DecodeError, Raw, Struct, UnsetType, field, json

from chio_sandbox import __version__
from chio_sandbox.brokers.http import json_limits
from chio_sandbox.brokers.http.async_kernel import AsyncKernel
from chio_sandbox.brokers.tools.upstream import Fields, ToolFailure, ToolUpstream
from chio_sandbox.kernel.calls import Call, Refused

WITH_HANDSHAKE = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS = ("2026-07-28",)
INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS, INTERNAL_ERROR, UNKNOWN_VERSION = (
    -32600,
    -32601,
    -32602,
    -32603,
    -32022,
)
MAX_CALLS = 64

_MAX_NAME = 128
_MAX_DEPTH = 64  # well below what makes the SDK drop a connection
_ARGUMENTS = json.Decoder(dict[str, Any] | None)
_NULL = Raw(b"null")
_NO_TOOL = "-"  # in the receipt of a request that names none
_READS_BESIDE_TOOLS = ("resources/read", "resources/subscribe", "prompts/get", "completion/complete")
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


class RpcMeta(Struct):
    progress_token: str | int | None = field(name="progressToken", default=None)
    version: str | None = field(name="io.modelcontextprotocol/protocolVersion", default=None)


class RpcParams(Struct, rename="camel"):
    """All that is read of any request. Only `name` and `arguments` go further."""

    name: str = ""
    arguments: Raw = _NULL
    protocol_version: str = ""
    request_id: str | int | None = None
    meta: RpcMeta | None = field(name="_meta", default=None)


class RpcMessage(Struct):
    method: str = ""  # a response has none
    id: str | int | UnsetType = UNSET
    params: RpcParams | None = None


class RpcError(Exception):
    def __init__(self, code: int, message: str, status: int = 200, **data: object) -> None:
        self.status = status
        self.fields = {"code": code, "message": f"chio-run: {message}"} | ({"data": data} if data else {})


class Methods:
    def __init__(self, upstreams: Mapping[str, ToolUpstream], kernel: AsyncKernel) -> None:
        self._upstreams, self._kernel = upstreams, kernel
        self._calls = 0

    async def answer(self, server: str, message: RpcMessage, on_progress: Callable[[Fields], None]) -> Fields:
        """Raises RpcError."""
        params = message.params or RpcParams()
        version = params.meta.version if params.meta and message.method != "initialize" else None
        if version is not None and version not in STATELESS:
            known = [*STATELESS, *WITH_HANDSHAKE]
            raise RpcError(UNKNOWN_VERSION, "unknown protocol version", 400, supported=known, requested=version[:80])
        try:
            result = await self._answer(server, message.method, params, bool(version), on_progress)
        except ToolFailure as failure:
            raise RpcError(INTERNAL_ERROR, str(failure)) from None
        return result | {"resultType": "complete"} if version else result

    async def refuse(self, server: str, defect: str, code: int, status: int, tool: str = _NO_TOOL) -> NoReturn:
        with contextlib.suppress(Refused):
            await self._kernel.admit(Call(f"tools.{server}", tool, {}, defect=defect))
        raise RpcError(code, defect, status)

    async def _answer(
        self, server: str, method: str, params: RpcParams, is_stateless: bool, on_progress: Callable[[Fields], None]
    ) -> Fields:
        us = {"name": server, "title": f"{server}, through chio-sandbox", "version": __version__}
        if method == "tools/call":
            result = await self._call(server, params, on_progress)
            if not is_stateless and not isinstance(result.get("structuredContent", {}), dict):
                del result["structuredContent"]  # the older versions allow only an object
            return result
        if method == "tools/list":
            return {"tools": await self._offered(server, is_stateless), **(_UNCACHED if is_stateless else {})}
        if method in ("initialize", "server/discover"):
            about = {"capabilities": {"tools": {}}, **await self._upstreams[server].describe()}
            if method == "initialize":
                version = params.protocol_version if params.protocol_version in WITH_HANDSHAKE else WITH_HANDSHAKE[-1]
                return {**about, "protocolVersion": version, "serverInfo": us}
            meta = {"io.modelcontextprotocol/serverInfo": us}
            return {**about, **_UNCACHED, "supportedVersions": [*STATELESS, *WITH_HANDSHAKE], "_meta": meta}
        if method == "ping":
            return {}
        complaint, status = f"only tools pass, and {method[:80]!r} does not; call a tool", 404 if is_stateless else 200
        if method in _READS_BESIDE_TOOLS:  # clients ask for the lists as a matter of routine, so those leave no receipt
            await self.refuse(server, complaint, NO_SUCH_METHOD, status)
        raise RpcError(NO_SUCH_METHOD, complaint, status)

    async def _offered(self, server: str, is_stateless: bool) -> list[Fields]:
        offered = []
        for tool in await self._upstreams[server].list_tools():
            if _is_name(tool["name"]) and self._kernel.offers(f"tools.{server}", tool["name"]):
                if not is_stateless and tool.get("outputSchema", {}).get("type") != "object":
                    tool.pop("outputSchema", None)
                if is_stateless:
                    tool.pop("execution", None)  # that version has no such member
                offered.append(tool)
        return offered

    async def _call(self, server: str, params: RpcParams, on_progress: Callable[[Fields], None]) -> Fields:
        """A refusal or a failure is a result, since that is what clients show to the model."""
        if not _is_name(params.name):
            await self.refuse(server, "the tool's name is missing or unusable; list the tools", INVALID_PARAMS, 200)
        try:
            encoded = _encoded_anew(bytes(params.arguments))
        except ValueError as error:
            await self.refuse(server, str(error), INVALID_PARAMS, 200, params.name)
        defect = f"{MAX_CALLS} tool calls are under way already; wait for one" if self._calls >= MAX_CALLS else None
        parameters = {"arguments_hash": self._kernel.salted_hash(encoded)}
        call = Call(f"tools.{server}", params.name, parameters, defect=defect, preview=encoded.decode())
        self._calls += 1
        try:
            await self._kernel.admit(call)
            return await self._upstreams[server].call(params.name, json.decode(encoded), on_progress)
        except Refused as refused:
            text = f"refused /tools/{server}/{params.name}: {refused}"
        except ToolFailure as failure:
            text = str(failure)
        finally:
            self._calls -= 1
        return {"content": [{"type": "text", "text": f"chio-run: {text}"}], "isError": True}


def _encoded_anew(arguments: bytes) -> bytes:
    """So that a server can't read other arguments than those whose hash is recorded. Raises ValueError."""
    try:
        value = json_limits.parse(arguments, _ARGUMENTS.decode, _MAX_DEPTH) or {}
    except json_limits.JsonTooLarge as excess:
        raise ValueError(f"the object of arguments {excess}") from None
    except (DecodeError, ValueError):
        raise ValueError("the arguments are not a JSON object; send one") from None
    return json.encode(value, order="sorted")


def _is_name(name: str) -> bool:
    return 0 < len(name) <= _MAX_NAME and name.isprintable() and name != "*"
