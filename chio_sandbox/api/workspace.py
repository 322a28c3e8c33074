"""What a computer and its forks have in common: grants on them, and commands in them."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

from msgspec.structs import replace

from chio_sandbox.admin import manage_grants
from chio_sandbox.api.arguments import Bounds, Duration, Path, Paths, absolute, duration, names, with_bounds
from chio_sandbox.api.async_session import AsyncSession
from chio_sandbox.api.command import Stream
from chio_sandbox.api.grant import Grant
from chio_sandbox.api.people import Agent, name_of
from chio_sandbox.api.process import CompletedRun, Process
from chio_sandbox.api.receipts import History, Receipt
from chio_sandbox.api.session import Session, Words, words_of
from chio_sandbox.api.typecheck import checked
from chio_sandbox.config import units
from chio_sandbox.config.labels import checked_key
from chio_sandbox.config.options import RunOptions
from chio_sandbox.confine.launch import SESSION
from chio_sandbox.diagnostics.why import Explanation, bindings, explain
from chio_sandbox.errors import InputError, SandboxError
from chio_sandbox.kernel import paths
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store

_STREAMS = ("stdin", "stdout", "stderr", "text", "encoding", "errors", "bufsize")


class GrantArguments(Bounds, total=False):
    """Under what a call is judged: `grant`, or else a new grant with the given bounds."""

    grant: Grant | Path | None
    agent: Agent | str | None
    profile: str | None
    gate: Mapping[str, str]
    read: Paths
    write: Paths
    net: str | Iterable[str]
    credential: str | Iterable[str]
    no_guards: Iterable[str]
    runner: str | None
    sign_in: bool


class SessionArguments(GrantArguments, total=False):
    cwd: Path | None  # from the workspace's top
    env: Mapping[str, Path] | None  # set in the worker, beside the few variables that always pass
    environ: Mapping[str, str] | None  # stands in for os.environ, where toolchains, keys and those few are found
    timeout: Duration | None
    approval_timeout: Duration | None
    ask: bool
    memory: str | int | None
    pids: int | None
    backend: str | None  # "auto", "namespaces" or "seccomp"
    home: str | None
    resume: str | None  # a run's id, or "last"; the other arguments then add to that run's
    runtime: Paths
    publish: Iterable[int | str]  # each a port, or "HOSTPORT:PORT"
    labels: Mapping[str, str]


class RunArguments(SessionArguments, total=False):
    stdin: Stream
    stdout: Stream
    stderr: Stream
    text: bool | None
    encoding: str | None
    errors: str | None
    bufsize: int
    shell: bool
    owned: bool  # it is killed when the calling process ends


@checked
class BaseWorkspace:
    def __init__(self, state: StateDir, workspace: str, options: RunOptions, fork: str | None) -> None:
        self._state = state
        self._workspace = workspace
        self._options = replace(options, from_api=True, workspace=workspace, cwd=workspace, in_fork=fork)
        self._fork = fork

    @property
    def history(self) -> History:
        """A computer's includes its forks'."""

        def runs(store: Store) -> list[str]:
            return [run.id for run in store.runs.on_computer(self._workspace) if self._fork in (None, run.fork)]

        return History(self._state, runs)

    def grant(self, *, to: Agent | str, fleet: bool = False, **bounds: Unpack[Bounds]) -> Grant:
        """A grant that holds here alone. Without `resources`, it has what chio-run would grant.

        With `fleet` it holds in any project, and takes nothing from this one's chio.toml.
        """
        issue = manage_grants.issue_for_fleet if fleet else manage_grants.issue
        token, _ = issue(self._state, with_bounds(replace(self._options, agent=name_of(to)), bounds))
        return Grant(self._state, token["id"])

    def start(self, command: Words = (), **options: Unpack[RunArguments]) -> Process:
        """Like `subprocess.Popen`. Raises a ChioError if the launch is refused, or the host can't confine."""
        given = self._run_options(tuple(map(os.fsdecode, words_of(command, options.get("shell")))), options)
        streams = {name: value for name, value in options.items() if name in _STREAMS}
        return Process(self._state, given, streams, options.get("owned", False), options.get("environ"))

    def session(self, **options: Unpack[SessionArguments]) -> Session:
        """A sandbox that lives across commands, until it is closed or this process ends."""
        return _opened(self._state, self._run_options(SESSION, options), options.get("environ"))

    def async_session(self, **options: Unpack[SessionArguments]) -> AsyncSession:
        """The same for asyncio. It opens with `async with`, or `await ....open()`."""
        return AsyncSession(partial(_opened, self._state, self._run_options(SESSION, options), options.get("environ")))

    def _run_options(self, command: tuple[str, ...], options: SessionArguments) -> RunOptions:
        given = replace(
            self._options_for(options),
            command=command,
            cwd=self._directory(options.get("cwd")),
            env=tuple(_variable(name, value) for name, value in (options.get("env") or {}).items()),
            runtime=absolute(options.get("runtime", ())),
            publish=tuple(map(str, options.get("publish", ()))),
            timeout=duration(options.get("timeout")),
            approval_timeout=duration(options.get("approval_timeout")),
            ask=options.get("ask", False),
            memory=options.get("memory"),
            pids=options.get("pids"),
            backend=options.get("backend"),
            home=options.get("home"),
            labels=tuple(f"{checked_key(key)}={value}" for key, value in options.get("labels", {}).items()),
            resume=options.get("resume"),
        )
        if "\0" in "".join((*given.command, *given.env)):
            raise InputError("the command or a variable holds a null byte", "remove it")
        return given

    def run(
        self,
        command: Words = (),
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        check: bool = False,
        **options: Unpack[RunArguments],
    ) -> CompletedRun:
        """Like `subprocess.run`. A call that is refused fails inside the command, and shows in `denied`."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        if capture_output:
            options["stdout"] = options["stderr"] = subprocess.PIPE
        with self.start(command, **options) as process:
            try:
                stdout, stderr = process.communicate(input)
            except BaseException:
                process.kill()
                raise
        result = CompletedRun(process, stdout, stderr)
        if result.ended_by == "timeout" and (limit := options.get("timeout")) is not None:
            raise subprocess.TimeoutExpired(result.args, units.duration(duration(limit), True), stdout, stderr)
        if result.ended_by in ("failure", "no_start"):
            raise SandboxError("; ".join(result.messages))
        if check:
            result.check_returncode()
        return result

    def why(
        self, target: Path | Receipt, operation: str | None = None, **arguments: Unpack[GrantArguments]
    ) -> Explanation:
        """Every term's verdict on a path, a resource or a past call. For a file, `operation` is "read" by default."""
        asked = f"{target.run}:{target.number}" if isinstance(target, Receipt) else os.fspath(target)
        return explain(self._state, self._options_for(arguments), asked, operation)[0]

    def whoami(self, **arguments: Unpack[GrantArguments]) -> dict[str, Any]:
        """What a run with these arguments would be bound to, as `chioctl whoami --json` gives it."""
        return bindings(self._state, self._options_for(arguments))

    def _options_for(self, arguments: GrantArguments) -> RunOptions:
        grant = arguments.get("grant")
        return replace(
            with_bounds(self._options, arguments),
            grant=grant.id if isinstance(grant, Grant) else grant and _file_or_id(os.fspath(grant)),
            agent=name_of(arguments.get("agent")),
            profile=arguments.get("profile"),
            gate=tuple(f"{tier}={verdict}" for tier, verdict in arguments.get("gate", {}).items()),
            read=absolute(arguments.get("read", ())),
            write=absolute(arguments.get("write", ())),
            net=names(arguments.get("net", ())),
            credential=names(arguments.get("credential", ())),
            no_guard=tuple(arguments.get("no_guards", ())),
            runner=arguments.get("runner"),
            sign_in=arguments.get("sign_in", False),
        )

    def _directory(self, asked: Path | None) -> str:
        directory = os.path.normpath(os.path.join(self._workspace, os.fspath(asked or ".")))
        if not paths.is_under(directory, self._workspace) and paths.is_under(directory, paths.WORKSPACE):
            directory = paths.rebase(directory, paths.WORKSPACE, self._workspace)
        if not paths.is_under(directory, self._workspace):
            raise InputError(f"cwd: {directory} is not in the workspace", f"give a directory under {self._workspace}")
        return directory


def _opened(state: StateDir, options: RunOptions, environ: Mapping[str, str] | None) -> Session:
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return Session(Process(state, options, streams, is_owned=True, environ=environ))


def _variable(name: str, value: Path) -> str:
    if "=" in name:
        raise InputError(f"env: the name {name!r} holds '='", "give the value apart")
    return f"{name}={os.fspath(value)}"


def _file_or_id(asked: str) -> str:
    return os.path.abspath(asked) if "/" in asked or "." in asked.replace("...", "") else asked
