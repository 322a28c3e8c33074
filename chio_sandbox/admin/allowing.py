"""Adding to a live run. The supervisor decides and signs; this side has the user's right to mount."""

import os
import socket
import time
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from chio_sandbox import errors, ids
from chio_sandbox.admin import manage_grants
from chio_sandbox.config.options import RunOptions
from chio_sandbox.confine import backends
from chio_sandbox.errors import InputError, SandboxError
from chio_sandbox.kernel import paths
from chio_sandbox.planning.environment import for_python
from chio_sandbox.policy import workspace
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.state_dir import StateDir, home_dir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import live_protocol, live_socket
from chio_sandbox.supervisor.live_protocol import AllowRequest, Failure, Granted, Needs, Reply
from chio_sandbox.text import some_of

GRANTING = ("read", "write", "net", "credential", "budget")
_SECONDS_TO_ANSWER = 120


def allow(
    state: StateDir,
    asked: str,
    options: RunOptions,
    by: str | None = None,
    question: str | None = None,
    once: bool = False,
) -> str:
    """Returns the further grant's id, once the worker can use it."""
    if not (question or set(GRANTING) & set(options.given())):
        raise InputError("nothing to add", f"give one of {', '.join(map(options.label, GRANTING))}")
    options = replace(options, cwd=options.cwd or workspace.current_dir())
    with Store(state) as store, ExitStack() as held:
        actor = manage_grants.acting(store, by, "operator", "add to a run")
        run = live_run(store, asked, options.cwd or "/", "give the same flags to the next chio-run")
        if run.parent:
            cause = f"run {run.id} is a sub-worker, which has only what run {run.parent} passed on"
            raise InputError(cause, "add to that one")
        request = AllowRequest(options, home_dir(os.environ), actor, question, once)
        if options.credential:
            from chio_sandbox.admin import late_credentials  # it loads ssl

            request = replace(request, credentials=late_credentials.unlocked(store, run, options, request.home))
        reply, init = _exchange(state, run, request, [], held)
        setup = backends.late_setup()
        if isinstance(reply, Needs):
            variables = for_python(workspace.host_variables(state))
            fds = [fd for top in reply.directories for fd in setup.writable(top, state.live, variables)]
            fds += setup.listeners(init, reply.ports, variables) if reply.ports else []
            for fd in fds:
                held.callback(os.close, fd)
            reply, init = _exchange(state, run, replace(request, met=reply), fds, held)
        if not isinstance(reply, Granted):
            raise InputError("a path changed while it was being added", "try again")
        try:
            if reply.places or reply.symlinks:
                setup.show(init, reply.places, reply.symlinks, for_python(workspace.host_variables(state)))
        except SandboxError:
            if reply.places:
                store.registry.revoke(reply.grant_id, actor, int(time.time()))
                raise
    time.sleep(reply.seconds_cached)
    return reply.grant_id


def live_run(store: Store, asked: str, directory: str, otherwise: str) -> RunStatus:
    """The last is the latest live run of the project that holds `directory`, or else the only live one."""
    live = {run.id: run for run in store.runs.unsealed() if store.is_live(run.id)}
    if ids.is_last(asked):
        tops = [run for run in live.values() if not run.parent]
        around = [run for run in tops if paths.is_under(directory, run.computer or "")]
        if not tops:
            raise InputError("no run is live", otherwise)
        if not around and tops[1:]:
            names = some_of([run.id for run in tops])
            raise InputError(f"{names} are live, and none in this directory", "name one; 'chioctl ps' lists them")
        return max(reversed(around or tops), key=lambda run: len(run.computer or ""))
    known = list(live) if ids.matching(list(live), asked) else [record.id for record in store.runs.records()]
    if (name := ids.select(known, asked, "run")) not in live:
        raise InputError(f"run {name} has ended", otherwise)
    return live[name]


def _exchange(
    state: StateDir, run: RunStatus, request: AllowRequest, fds: list[int], held: ExitStack
) -> tuple[Reply, int]:
    require_awake(run)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(_SECONDS_TO_ANSWER)
        try:
            with live_socket.address(state, run.id) as address:
                connection.connect(address)
            live_protocol.send(connection, request, fds)
            reply, (init,) = live_protocol.receive(connection, Reply)
        except OSError:
            raise SandboxError(
                f"run {run.id} did not answer",
                f"see with 'chioctl ps' that it is live, and that {state.live} can hold a socket",
            ) from None
    held.callback(os.close, init)
    if isinstance(reply, Failure):
        raise getattr(errors, reply.kind, errors.ChioError)(reply.cause, reply.remedy)
    return reply, init


def require_awake(run: RunStatus) -> None:
    import psutil

    with suppress(psutil.Error):
        if psutil.Process(run.pid).status() == psutil.STATUS_STOPPED:
            raise InputError(f"run {run.id} is suspended", "end this command line with '& fg'")
