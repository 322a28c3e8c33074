"""The SDK's session, over ours. Manifests, patches and archives are all carried out by calls inside the sandbox."""

import asyncio
import contextlib
import io
import itertools
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias

from agents import sandbox as sdk
from agents.sandbox.errors import ExecNonZeroError
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState, pty_types
from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload

from chio_sandbox import AsyncSession, ChioError, InputError, SandboxError
from chio_sandbox.adapters.lease import MAX_OUTPUT, Lease, shell_status
from chio_sandbox.adapters.openai_agents.jobs import BackgroundJob
from chio_sandbox.adapters.settings import ChioSettings

WORKSPACE = "/workspace"
_MAX_TRANSFER = 512 << 20  # of a file or a snapshot, which the harness holds in memory
_TAR_SECONDS = 600  # what the agent left running can stop it
_User: TypeAlias = str | sdk.User | None


class ChioSessionState(SandboxSessionState):
    type: Literal["chio"] = "chio"
    run: str | None = None  # the latest
    fork: str | None = None
    fork_is_snapshot: bool = False


def check_manifest(manifest: sdk.Manifest) -> None:
    if manifest.mount_targets():
        raise InputError("a chio sandbox can't mount storage", "mount it on the host, and give the client read=")
    if any(grant.host_path for grant in manifest.extra_path_grants):
        raise InputError("a manifest can't share a host_path with a chio sandbox", "give the client read= or write=")
    _check_user(manifest.users or manifest.groups)


def _check_user(asked: object) -> None:
    if asked:
        raise InputError("a chio sandbox has only your own user", "leave out run_as, user, users and groups")


class ChioSession(BaseSandboxSession):
    state: ChioSessionState

    def __init__(self, state: ChioSessionState, settings: ChioSettings) -> None:
        self.state, self._settings = state, settings
        self._open: tuple[Lease, AsyncSession] | None = None
        self._jobs: dict[int, BackgroundJob] = {}
        self._job_ids = itertools.count(pty_types.PTY_PROCESS_ID_MIN)
        published = [str(each).split(":") for each in getattr(settings, "publish", ())]
        self._host_ports = {int(ports[-1]): int(ports[0]) for ports in published}
        state.exposed_ports = tuple(self._host_ports)

    @property
    def _box(self) -> AsyncSession:
        if self._open is None:
            raise SandboxError("the session is not running", "start it first, as with 'async with session'")
        return self._open[1]

    async def _ensure_backend_started(self) -> None:
        """One that was revoked or ran out stays ended, though the runner would restart it under a new grant."""
        if self._open is None:
            lease = Lease(self._settings, {"harness": "openai-agents"}, keep=True)
            self._open = lease, await lease.open_async(self.state.fork)
            self._set_start_state_preserved(self.state.fork is not None)
            self.state.run, self.state.fork = lease.session.run_id, lease.fork.id
        else:
            self._set_start_state_preserved(True)
        await self._exec_checked_nonzero("true")

    async def _after_start_failed(self) -> None:
        if await self.running():
            await self._shutdown_backend()

    async def _shutdown_backend(self) -> None:
        if self._open is not None:
            lease, self._open = self._open[0], None
            await lease.close_async()
            self.state.fork = lease.fork.id if lease.is_kept else None

    async def running(self) -> bool:
        return self._open is not None and self._box.sync.ended_by is None

    async def _validate_manifest_application(self, *, manifest: sdk.Manifest | None = None, **options: Any) -> None:
        check_manifest(manifest or self.state.manifest)
        await super()._validate_manifest_application(manifest=manifest, **options)

    async def _resolve_exposed_port(self, port: int) -> sdk.ExposedPortEndpoint:
        return sdk.ExposedPortEndpoint("127.0.0.1", self._host_ports[port])

    def _prepare_exec_command(self, *command: str | Path, shell: bool | list[str], user: _User) -> list[str]:
        _check_user(user)
        return list(super()._prepare_exec_command(*command, shell=shell, user=None))

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> sdk.ExecResult:
        return await self._run(*command, timeout=timeout, max_output=MAX_OUTPUT, truncate=True)

    async def _run(self, *command: str | Path, **options: Any) -> sdk.ExecResult:
        with _failing_as_exec(command):
            variables = await self.state.manifest.environment.resolve()
            done = await self._box.run(command, env=variables, capture_output=True, **options)
        return sdk.ExecResult(stdout=done.stdout, stderr=done.stderr, exit_code=shell_status(done.returncode))

    def normalize_path(self, path: Path | str, *, for_write: bool = False) -> Path:
        if Path(path).is_relative_to(WORKSPACE) and not Path(path).is_relative_to(self.state.manifest.root):
            path = Path(path).relative_to(WORKSPACE)
        return Path(super().normalize_path(path, for_write=for_write))

    async def read(self, path: Path, *, user: _User = None) -> io.IOBase:
        _check_user(user)
        try:
            return io.BytesIO(await self._box.read_file(self.normalize_path(path), limit=_MAX_TRANSFER))
        except FileNotFoundError as error:
            raise sdk.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except (OSError, ChioError) as error:
            raise sdk.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: _User = None) -> None:
        _check_user(user)
        content = coerce_write_payload(path=path, data=data).stream.read()
        try:
            await self._box.write_file(self.normalize_path(path, for_write=True), content)
        except (OSError, ChioError) as error:
            raise sdk.WorkspaceArchiveWriteError(path=path, message=str(error), cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        script = f'tar -C "$0" {" ".join(workspace_tar_exclude_args(self))} -cf - .'
        done = await self._run(
            "sh", "-c", script, self.state.manifest.root, max_output=_MAX_TRANSFER, timeout=_TAR_SECONDS
        )
        if done.exit_code > 1:  # 1 means that a file changed meanwhile
            raise ExecNonZeroError(sdk.ExecResult(stdout=b"", stderr=done.stderr, exit_code=2), command=["tar"])
        return io.BytesIO(done.stdout)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        command = ("tar", "-C", self.state.manifest.root, "--no-same-owner", "-xf", "-")
        done = await self._run(*command, input=data.read(), max_output=MAX_OUTPUT, truncate=True, timeout=_TAR_SECONDS)
        if not done.ok():
            raise ExecNonZeroError(done, command=command)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: _User = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        words = self._prepare_exec_command(*command, shell=shell, user=user)
        if "\0" in "".join(words):  # the model's mistake, and an error would end the whole run
            return pty_types.PtyExecUpdate(None, b"a command can't hold a null byte", 126, None)
        if tty:  # The terminal is made inside, so none of the host's is shared.
            words = ["env", "SHELL=/bin/sh", "script", "-qefc", shlex.join(words), "/dev/null"]
        with _failing_as_exec(command):
            variables = await self.state.manifest.environment.resolve()
            started = await asyncio.to_thread(
                self._box.sync.start,
                words,
                env=variables,
                timeout=timeout,
                stdin=subprocess.PIPE if tty else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        self._jobs[number := next(self._job_ids)] = job = BackgroundJob(started)
        if len(self._jobs) > pty_types.PTY_PROCESSES_MAX:
            self._jobs.pop(min(self._jobs)).close()
        seconds = pty_types.clamp_pty_yield_time_ms(int(1000 * (10 if yield_time_s is None else yield_time_s))) / 1000
        return await self._update(number, job, seconds, max_output_tokens)

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> pty_types.PtyExecUpdate:
        job = self._resolve_pty_session_entry(pty_processes=self._jobs, session_id=session_id)
        if chars:
            job.send(chars.encode())
        asked = int(1000 * (yield_time_s or 0))
        seconds = pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=asked, input_empty=not chars) / 1000
        return await self._update(session_id, job, seconds, max_output_tokens)

    async def _update(
        self, number: int, job: BackgroundJob, seconds: float, max_tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        with _failing_as_exec(()):
            output, status = await job.collect(seconds)
        if status is not None:
            self._jobs.pop(number, None)
        text, tokens = pty_types.truncate_text_by_tokens(output, max_tokens)
        return pty_types.PtyExecUpdate(number if status is None else None, text.encode(), status, tokens)

    async def pty_terminate_all(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].close()


@contextlib.contextmanager
def _failing_as_exec(command: tuple[str | Path, ...]) -> Iterator[None]:
    try:
        yield
    except subprocess.TimeoutExpired as error:
        raise sdk.ExecTimeoutError(command=command, timeout_s=error.timeout) from None
    except (OSError, ChioError) as error:
        raise sdk.ExecTransportError(command=command, message=str(error), cause=error) from error
