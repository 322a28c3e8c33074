"""One fetch or push over ssh, from `planning/git_ssh.py` in the worker to an ssh outside, under the same rules."""

import contextlib
import os
import re
import socket
from collections.abc import AsyncIterator, Mapping

import msgspec

from chio_sandbox.brokers.credentials import admitting, git_push
from chio_sandbox.brokers.credentials.credential import Unlocked
from chio_sandbox.brokers.http import http_server
from chio_sandbox.brokers.http.async_kernel import AsyncKernel
from chio_sandbox.brokers.http.forwarding import Body, Unreadable
from chio_sandbox.brokers.http.wire import Wire
from chio_sandbox.brokers.launcher import ask
from chio_sandbox.kernel.calls import Refused
from chio_sandbox.kernel.credentials import FETCH, PUSH, SSH_REPOSITORY
from chio_sandbox.kernel.receipts.canonical import Json

TUNNEL_HOST = "git-ssh.invalid"  # what the worker's transport asks the proxy for
_MAX_REQUEST, _MAX_COMPLAINT = 8192, 1000


async def serve(client: Wire, table: Mapping[str, Unlocked], kernel: AsyncKernel, launcher: socket.socket) -> None:
    line = b""
    while not line.endswith(b"\n") and len(line) < _MAX_REQUEST and (more := await client.receive(_MAX_REQUEST)):
        line += more
    try:
        host, port, service, repository, is_version_2 = msgspec.json.decode(line, type=tuple[str, int, str, str, bool])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    known = [each for each in table.values() if each.settings.rules.target_for(host, port, is_ssh=True)]
    if not known or service not in (FETCH, PUSH):
        return None
    await client.send(b"+")
    asked: Json = {"host": host, "port": port, "ssh": True, "method": "POST", "git": service}
    if is_sound := re.fullmatch(SSH_REPOSITORY, repository, re.ASCII):
        asked["path"] = f"/{repository.strip('/')}/{service}"
    settings = (admitting.best_match(known, asked, kernel) if is_sound else known[0]).settings

    async def admit(defect: str | None = None) -> None:
        await admitting.admit(kernel, settings.name, asked, client.connection, defect)

    try:
        await admit(None if is_sound else "the repository's path has unusual characters; write it like owner/app.git")
    except Refused as refused:
        return await client.send(_error(str(refused)))
    target = settings.rules.target_for(host, port, is_ssh=True)
    version = "version=2" if is_version_2 and service == FETCH else ""
    try:
        *streams, pidfd = ask(launcher, os.fsencode(f"{settings.name} {target} {version} {service} '{repository}'"))
    except OSError as error:
        return await client.send(_error(f"ssh can't be started ({error.strerror})"))
    os.close(pidfd)
    data, output, errors = (socket.socket(fileno=fd) for fd in streams)
    body = Body(None)
    body.pieces = _pieces(client)

    async def upload() -> None:
        if service == PUSH:
            try:
                await git_push.read_commands(body, asked)
            except Unreadable as fault:
                if not body.peeked:  # git has left, as it does when the server has refused it
                    return data.shutdown(socket.SHUT_WR)
                await admit(str(fault))
            await admit()
        with contextlib.suppress(OSError):
            async for piece in body:
                await http_server.send(data, piece)
        return data.shutdown(socket.SHUT_WR)

    with data, output, errors:
        for stream in (data, output, errors):
            stream.setblocking(False)
        try:
            await http_server.all_of(upload(), _download(output, errors, client))
        except Refused as refused:
            line = git_push.refusal(body, asked, f"chio-run: {refused}") if asked["refs"] else _error(str(refused))
            await client.send(line)
            while await client.receive():  # git goes on to send its pack
                pass
    return None


async def _download(data: socket.socket, errors: socket.socket, client: Wire) -> None:
    has_spoken = False
    with contextlib.suppress(ConnectionResetError):
        while piece := await http_server.receive(data):
            has_spoken = True
            await client.send(piece)
    if not has_spoken:
        complaint = b""
        while len(complaint) < _MAX_COMPLAINT and (more := await http_server.receive(errors, _MAX_COMPLAINT)):
            complaint += more
        await client.send(_error(f"ssh, outside the sandbox, said: {complaint.decode(errors='replace').strip()}"))
    client.connection.shutdown(socket.SHUT_WR)


async def _pieces(client: Wire) -> AsyncIterator[bytes]:
    while piece := await client.receive():
        yield piece


def _error(text: str) -> bytes:
    return git_push.packet(f"ERR chio-run: {text}".encode())
