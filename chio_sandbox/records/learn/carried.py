"""What the run's runner and --config file defined. Receipts don't hold it, and the new file takes their place."""

from typing import Any

from chio_sandbox.config import config_file
from chio_sandbox.config.settings import SIGNED_IN
from chio_sandbox.config.toml_reading import document_in
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths
from chio_sandbox.records.verified_runs import PastRun


class Carried:
    def __init__(self, run: PastRun, home: str) -> None:
        named = [paths.from_wire(path) for path in run.launch["asked"]["settings"]]
        self.user_files = [f"{directory}/config.toml" for directory in named[:2]]  # it applies to the next run as well
        self.files: list[str] = []
        self.lost: list[str] = []
        self.tables: dict[str, dict[str, Any]] = {
            name: {} for name in ("models", "tools", "credentials", "labels", "seed", "files", "resume")
        }
        self.variables: dict[str, str] = {}
        self.wiring: dict[str, Any] = {}  # further keys of [run]
        self._is_signed_in = (run.launch.get("home") or "").endswith(SIGNED_IN)
        for path in named[2:]:
            if path not in self.user_files and not path.endswith((".pem", ".crt", ".cer")):  # a ca_file
                try:
                    self._take(path, home)
                except InputError:
                    self.lost.append(path)

    def _take(self, path: str, home: str) -> None:
        if paths.is_under_any(path, ("/dev/fd", "/dev/stdin", "/proc")):
            raise InputError("it was a stream")
        content = config_file.read_bytes(path, regular_only=True)
        settings = config_file.parse(content, path, home)
        document = document_in(content, path)
        for name, route in document.get("models", {}).items():
            self.tables["models"][name] = self.tables["models"].get(name, {}) | route
        for name, server in document.get("tools", {}).items():
            located = settings.servers[name]  # its relative paths started at that file
            places = {"command": list(located.command), "cwd": located.cwd, "grant": located.grant}
            self.tables["tools"][name] = server | {key: places[key] for key in places if key in server}
        for stated, (name, table) in zip(settings.credentials, document.get("credentials", {}).items(), strict=True):
            places = {"key_command": list(stated.key_command), "ca_file": stated.ca_file}
            table |= {key: places[key] for key in places if key in table}
            self.tables["credentials"][name] = self.tables["credentials"].get(name, {}) | table
        self.tables["labels"] |= settings.labels
        for kind in ("seed", "files"):
            self.tables[kind] |= document.get("run", {}).get(kind, {})
        run, variables = document.get("run", {}), settings.variables
        self.wiring |= {name: run[name] for name in ("tool_entry", "instructions") if name in run}
        if settings.resume:  # the new file's run.command has the task in it too, which a resumed run must not repeat
            self.tables["resume"] = run["resume"] | {"command": settings.resume.command}
        if self._is_signed_in and settings.wiring.sign_in:
            self.wiring["sign_in"] = run["sign_in"] | {"enabled": True}
            variables |= settings.wiring.sign_in.variables
        self.variables |= {name: name if text is None else f"{name}={text}" for name, text in variables.items()}
        self.files.append(path)
