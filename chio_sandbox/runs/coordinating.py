"""Answering a worker on its control socket. All that it sends is hostile."""

import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from chio_sandbox.brokers.launcher import Program, Table
from chio_sandbox.config import options
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import from_options
from chio_sandbox.confine.launch import HOME
from chio_sandbox.diagnostics import whoami, wishes
from chio_sandbox.errors import ChioError, DelegationError, InputError, SandboxError
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.tokens.issuing import Terms
from chio_sandbox.linux import descriptors, own_python
from chio_sandbox.planning.environment import with_ledger
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy import subworkers
from chio_sandbox.policy.grants import children, stored_grants
from chio_sandbox.runs.spawning import RunEnded, RunNotice, SubworkerJob, SupervisorChannel, encode
from chio_sandbox.supervisor.launcher_process import LauncherProcess
from chio_sandbox.supervisor.outcome import SANDBOX_FAILED
from chio_sandbox.supervisor.session import Authority
from chio_sandbox.text import shown

_MAX_REQUEST_BYTES = 1 << 20
_MAX_SUBWORKERS_IN_ALL = 10_000
_MAX_REPEATS = 200  # of one option
_MAX_WAKEUPS = 4096  # that are taken at once
_SECONDS_TO_ASK = 30
_SECONDS_TO_SEAL = 8
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _RunRequest(msgspec.Struct, tag="run", tag_field="ask", forbid_unknown_fields=True):
    words: list[str]  # chio-run's arguments
    cwd: str
    environment: dict[str, str]


class _WhoAmIRequest(msgspec.Struct, tag="whoami", tag_field="ask"):
    as_json: bool


class _WhyRequest(msgspec.Struct, tag="why", tag_field="ask"):
    target: str | None
    cwd: str


_Request = _RunRequest | _WhoAmIRequest | _WhyRequest


class _SubworkerCount:
    """This process's sub-workers."""

    lock = threading.Lock()
    live = 0
    in_all = 0


def programs(plan: Plan, environ: dict[str, str]) -> Table:
    """The plan is fixed here, before the worker starts, so a request can't add a path or a tool server to it."""
    command = [*own_python.command("chio_sandbox.runs.subworker_start"), plan.spec.backend]
    at_once = _MAX_SUBWORKERS_IN_ALL  # they are counted before they are asked for
    environ = with_ledger(environ)  # only a sub-worker's supervisor gets it
    row = Program(command, environ, None, encode(plan), takes_descriptors=True, at_once=at_once, seconds_to_end=0)
    return {b"subworker": row}


def serve(
    authority: Authority, connection: socket.socket, launchers: Sequence[LauncherProcess], say: Callable[[str], None]
) -> None:
    try:
        request = _receive(connection)
        if isinstance(request, _WhoAmIRequest):
            with authority.kernel.lock:
                bound = whoami.of(authority.store, authority.plan.spec, authority.kernel.judge)
            _send(connection, {"text": json.dumps(bound) if request.as_json else "\n".join(whoami.lines(bound))})
        elif isinstance(request, _WhyRequest):
            with authority.kernel.lock:
                lines = list(wishes.for_the_worker(authority, request.target, request.cwd))
            _send(connection, {"text": "\n".join(lines)})
        elif (given := options.parse(request.words, inside=True)).help:
            _send(connection, {"text": _help()})
        else:
            _run(authority, connection, request, given, launchers, say)
    except ChioError as error:
        _send(connection, {"error": shown(str(error))})


def _receive(connection: socket.socket) -> _Request:
    connection.settimeout(_SECONDS_TO_ASK)
    with connection.makefile("rb") as stream:
        line = stream.readline(_MAX_REQUEST_BYTES)
    try:
        parsed = json.loads(line)
        if "\0" in "".join(_texts(parsed)) or not os.fsencode("".join(_texts(parsed))):
            raise ValueError
        request: _Request = msgspec.convert(parsed, _Request)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise InputError("the request is malformed or too large", "use the sandbox's own chio-run") from None
    return request


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(member)


def _send(connection: socket.socket, reply: Json, fds: tuple[int, ...] = ()) -> None:
    line = json.dumps(reply).encode() + b"\n"
    socket.send_fds(connection, [line[:1]], fds)
    connection.sendall(line[1:])


def _help() -> str:
    rows = [f"  {options.synopsis(name):22}{spec.help}" for name, spec in options.OPTIONS.items() if spec.inside]
    purpose = "Run CMD as a sub-worker, under a grant delegated from this sandbox's own."
    return "\n".join(["Usage: chio-run [OPTIONS] -- CMD...", "", purpose, "", *rows])


def _run(
    authority: Authority,
    connection: socket.socket,
    request: _RunRequest,
    given: RunOptions,
    launchers: Sequence[LauncherProcess],
    say: Callable[[str], None],
) -> None:
    spec = authority.plan.spec
    # The values of these are never read, since that could look at the host's files.
    outside_only = [name for name in given.given() if not options.OPTIONS[name].inside]
    given = RunOptions(
        command=given.command, **{name: getattr(given, name) for name, each in options.OPTIONS.items() if each.inside}
    )
    for name in filter(options.is_repeatable, given.given()):
        if len(getattr(given, name)) > _MAX_REPEATS:
            raise InputError(f"{given.label(name)} is given more than {_MAX_REPEATS} times", "give fewer")
    typed = from_options(given, request.cwd, HOME)
    if not typed.command or not typed.command[0]:
        raise InputError("no command given", "put it after '--', as in: chio-run --allow /workspace/src:read -- ls src")
    agent = subworkers.agent_name(spec.agent, typed)
    wanted = replace(children.terms(authority.kernel.judge.lineage[-1], typed, given), rules=spec.rules)
    with _counted(spec.limits.subworkers) as no_room:

        def terms() -> Terms:
            if outside_only:
                raise DelegationError(
                    f"{given.label(outside_only[0])} is not an option inside a sandbox, where a run can only narrow",
                    "see 'chio-run --help'",
                )
            if no_room:
                raise no_room
            # So that a refusal makes no key.
            stored_grants.child_of(authority.store, authority.kernel.judge.lineage, wanted, authority.clock)
            return replace(wanted, subject=authority.store.agent_signer(agent).public_key)

        asked = {"command": list(typed.command), "agent": agent}
        try:
            token = authority.delegate(
                {**asked, "rights": {name: sorted(ops) for name, ops in wanted.rights.items()}}, terms
            )
        except ChioError as error:
            raise InputError(f"refused: {error.cause}", error.remedy) from None
        try:
            parent = subworkers.CoordinatorState(
                authority.plan, authority.run, authority.stored_bytes, authority.clock.now()
            )
            grant = stored_grants.verified(authority.store, token)[-1]
            chosen = subworkers.narrowing(parent, typed, request.environment, token, grant)
            status = _supervise(chosen, authority, connection, launchers[0], say)
        finally:
            authority.store.registry.revoke(token["id"], spec.agent, int(time.time()))  # which frees its share
            authority.charge_for_child(token)
    connection.sendall(bytes([status]))


@contextmanager
def _counted(at_once: int) -> Iterator[DelegationError | None]:
    """Yields why there is no room, if there is none."""
    with _SubworkerCount.lock:
        _SubworkerCount.live, _SubworkerCount.in_all = _SubworkerCount.live + 1, _SubworkerCount.in_all + 1
        is_crowded, is_spent = _SubworkerCount.live > at_once, _SubworkerCount.in_all > _MAX_SUBWORKERS_IN_ALL
    try:
        if is_crowded:
            yield DelegationError(
                f"this run may have {at_once} sub-workers at once", "wait for one to end, or raise limits.subworkers"
            )
        elif is_spent:
            yield DelegationError(f"a run may ask for {_MAX_SUBWORKERS_IN_ALL:,} sub-workers in all", "start a new one")
        else:
            yield None
    finally:
        with _SubworkerCount.lock:
            _SubworkerCount.live -= 1


def _supervise(
    chosen: subworkers.Narrowing,
    authority: Authority,
    connection: socket.socket,
    launcher: LauncherProcess,
    say: Callable[[str], None],
) -> int:
    """The coordinator gets the far ends of the sub-worker's streams, and its exit status."""
    with ExitStack() as stack:
        channel = stack.enter_context(closing(SupervisorChannel()))
        try:
            with channel.passing(SubworkerJob(chosen, launcher.process.pid)) as fds:
                *streams, exited = launcher.start("subworker", fds)
        except OSError as error:
            raise SandboxError(f"can't start a sub-worker ({error.strerror})", "try again with fewer") from None
        stack.callback(os.close, exited)
        stack.enter_context(channel.wakeups)
        stack.callback(_take_spending, channel, authority)
        stack.callback(_end, exited, authority, chosen.token)
        try:
            _send(connection, {}, tuple(streams))
        finally:
            for fd in streams:
                os.close(fd)
        poller = select.poll()
        for fd in (exited, connection.fileno(), channel.wakeups.fileno()):
            poller.register(fd, select.POLLIN)
        offset = 0
        while exited not in (ready := dict(poller.poll())):
            if channel.wakeups.fileno() in ready:
                if not channel.wakeups.read(_MAX_WAKEUPS):
                    poller.unregister(channel.wakeups)
                reports, offset = channel.read(offset)
                for report in reports:
                    if isinstance(report, RunNotice):
                        say(report.text)
            elif numbers := connection.recv(64):
                for number in filter(_PASSED_ON.__contains__, numbers):
                    _signal(exited, number)
            else:
                break
        ended = channel.first(RunEnded)
    return ended.status if ended else SANDBOX_FAILED


def _take_spending(channel: SupervisorChannel, authority: Authority) -> None:
    if ended := channel.first(RunEnded):  # a supervisor that was killed has sent none
        with authority.kernel.lock:
            authority.tally.spending.note_subworker(ended.spending)


def _end(pidfd: int, authority: Authority, token: Json) -> None:
    """A sub-worker does not outlive whoever asked for it. Revoked, it still seals its log."""
    exited = select.poll()
    exited.register(pidfd, select.POLLIN)
    if not exited.poll(0):
        with suppress(ChioError):
            authority.store.registry.revoke(token["id"], authority.plan.spec.agent, int(time.time()))
        exited.poll(_SECONDS_TO_SEAL * 1000)
        _signal(pidfd, signal.SIGKILL)
        exited.poll()


def _signal(pidfd: int, number: int) -> None:
    with suppress(ProcessLookupError):
        descriptors.send_signal(pidfd, number)
