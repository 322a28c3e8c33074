"""Inspect AI's sandbox "chio". Inspect loads this module by its entry point."""

import contextlib
import os
import pwd
import subprocess
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, overload

from inspect_ai import util
from inspect_ai.log import transcript
from inspect_ai.util._subprocess import max_subprocesses_context_var
from pydantic import BaseModel

from chio_sandbox import AsyncSession, InputError, OutputLimitExceeded, SandboxError
from chio_sandbox.adapters.lease import Lease, shell_status
from chio_sandbox.adapters.settings import ChioSettings

__all__ = ["ChioSandboxEnvironment", "ChioSettings"]

_Config = BaseModel | str | None


@util.sandboxenv(name="chio")
class ChioSandboxEnvironment(util.SandboxEnvironment):
    _open: ClassVar[dict[Lease, _Config]] = {}

    def __init__(self, lease: Lease, box: AsyncSession) -> None:
        super().__init__()
        self._lease, self._box = lease, box
        self.fork, self.session = lease.fork, lease.session

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ChioSettings(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: _Config) -> None:
        """Bad settings fail the task once, and not each sample."""
        _settings(config).computer()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: _Config, metadata: dict[str, str]
    ) -> dict[str, util.SandboxEnvironment]:
        labels = {"harness": "inspect", "task": task_name, "sample": metadata.get("__sample_id__")}
        lease = Lease(_settings(config), labels, keep=False)
        box = await lease.open_async()
        cls._open[lease] = config
        util.store().set("chio", {"run": lease.session.run_id, "fork": lease.fork.id})
        return {"default": cls(lease, box)}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: _Config, environments: dict[str, util.SandboxEnvironment], interrupted: bool
    ) -> None:
        for environment in environments.values():
            lease = environment.as_type(cls)._lease
            await lease.close_async()
            cls._open.pop(lease, None)
            transcript().info({"summary": [*lease.summary()]}, source="chio")  # plain text would be read as Markdown

    @classmethod
    async def task_cleanup(cls, task_name: str, config: _Config, cleanup: bool) -> None:
        """With --no-sandbox-cleanup, every sample's sandbox is still open."""
        for lease in [lease for lease, its_config in cls._open.items() if its_config == config]:
            del cls._open[lease]
            lease.keep = lease.keep or not cleanup
            await lease.close_async()
            if lease.is_kept:
                print(f"chio: run {lease.session.run_id} left changes: chioctl diff {lease.fork.id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        print("Sandboxes end with their eval. 'chioctl forks' lists the kept forks, and 'chioctl discard' removes one.")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> util.ExecResult[str]:
        # No public name tells the value of --max-subprocesses.
        throttle = util.concurrency("subprocesses", max_subprocesses_context_var.get(), resizable=True)
        async with throttle if concurrency else contextlib.nullcontext():
            with _as_inspect_expects(user, *cmd, cwd or ""):
                done = await self._box.run(
                    cmd,
                    input=input.encode() if isinstance(input, str) else input,
                    cwd=cwd,
                    env=env,
                    timeout=timeout,
                    capture_output=True,
                    max_output=util.SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                    truncate=True,
                )
        if isinstance(done.start_error, PermissionError):
            raise done.start_error
        return util.ExecResult(
            done.returncode == 0, shell_status(done.returncode), _text(done.stdout), _text(done.stderr)
        )

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspect_expects(user, file):
            await self._box.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        with _as_inspect_expects(user, file):
            content = await self._box.read_file(file, limit=util.SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> util.SandboxConnection:
        with _as_inspect_expects(user):
            return util.SandboxConnection(type="chio", command=f"chioctl exec {self.session.run_id} -- bash")

    def default_polling_interval(self) -> float:
        return 0.2


def _settings(config: _Config) -> ChioSettings:
    """Text names a project's directory, or a settings file."""
    if isinstance(config, str):
        return ChioSettings.model_validate({"project" if os.path.isdir(config) else "config": config})
    if not isinstance(config, ChioSettings | None):
        raise InputError(f"the sandbox chio can't use a {type(config).__name__}", "give it a path, or ChioSettings")
    return config or ChioSettings()


@contextlib.contextmanager
def _as_inspect_expects(user: str | None, *words: str) -> Iterator[None]:
    """Inspect shows these errors to the model, while any other would end the sample."""
    if user not in (None, str(os.geteuid()), *_own_name()):
        raise util.SandboxUserUnsupportedError(f"a chio sandbox has only your own user, so it can't act as {user!r}")
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")
    try:
        yield
    except subprocess.TimeoutExpired as error:
        output = _text(error.stdout) + _text(error.stderr)
        message = f"the command timed out after {error.timeout} seconds"
        raise util.SandboxTimeoutError(message, output or None, reason="command") from None
    except OutputLimitExceeded:
        raise util.OutputLimitExceededError(util.SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
    except SandboxError as error:
        raise util.SandboxUnavailableError(str(error)) from error


def _own_name() -> list[str]:
    try:
        return [pwd.getpwuid(os.geteuid()).pw_name]
    except KeyError:
        return []


def _text(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace")
