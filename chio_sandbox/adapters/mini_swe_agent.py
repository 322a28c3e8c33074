"""An environment for mini-swe-agent."""

import _thread
import contextlib
import platform
import subprocess
import weakref
from typing import Any

from minisweagent.exceptions import Submitted

from chio_sandbox import InputError
from chio_sandbox.adapters.lease import MAX_OUTPUT, Lease, shell_status
from chio_sandbox.adapters.settings import ChioSettings

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class ChioEnvironmentConfig(ChioSettings, frozen=True):
    """These apply to each command, as in mini-swe-agent's own environments."""

    cwd: str = ""
    env: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    timeout: float = 30
    interpreter: tuple[str, ...] = ("bash", "-c")


class ChioEnvironment:
    def __init__(self, **settings: Any) -> None:
        self.config = ChioEnvironmentConfig(**settings)
        self._lease = Lease(
            self.config, {"harness": "mini-swe-agent"}, keep=bool(self.config.project), logger="minisweagent"
        )
        self._lease.open()
        self.fork, self.session = self._lease.fork, self._lease.session
        # mini-swe-agent's runners never call `cleanup`; they drop the environment, or exit.
        weakref.finalize(self, _close_soon, self._lease).atexit = False

    def cleanup(self) -> None:
        self._lease.close()

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        """A session that has ended raises SandboxError, so that the agent stops paying for turns."""
        try:
            done = self.session.run(
                [*self.config.interpreter, action.get("command", "")],
                cwd=cwd or self.config.cwd or None,
                env=self.config.env,
                timeout=timeout or self.config.timeout,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                max_output=MAX_OUTPUT,
                truncate=True,
            )
        except (subprocess.TimeoutExpired, OSError, InputError) as error:
            return {
                "output": (getattr(error, "output", None) or b"").decode(errors="replace"),
                "returncode": -1,
                "exception_info": str(error),
                "extra": {"exception_type": type(error).__name__, "exception": str(error)},
            }
        output = done.stdout.decode(errors="replace")
        first, _, submission = output.lstrip().partition("\n")
        if done.returncode == 0 and first.strip() == _SUBMIT:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        note = f"only the last {MAX_OUTPUT >> 20} MiB of the output were kept" if done.truncated else ""
        return {"output": output, "returncode": shell_status(done.returncode), "exception_info": note}

    def get_template_vars(self, **given: Any) -> dict[str, Any]:
        """Unlike the local environment's, these leave out the harness's variables, which hold its keys."""
        cwd = self.config.cwd or self.session.cwd
        return {**self.config.model_dump(mode="json"), **platform.uname()._asdict(), "cwd": cwd, **given}

    def serialize(self) -> dict[str, Any]:
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{type(self).__module__}.{type(self).__name__}",
        }
        return {"info": {"config": config, "chio": {"run": self.session.run_id, "fork": self.fork.id}}}


def _close_soon(lease: Lease) -> None:
    """The garbage collector calls this in any thread, which may hold the very locks that closing takes."""
    with contextlib.suppress(RuntimeError):  # the program is exiting, which closes it too
        _thread.start_new_thread(lease.close, ())
