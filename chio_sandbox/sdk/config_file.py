"""Reading the TOML schema that the user's file, --config, runners and a workspace's chio.toml all share."""

import os
import stat
import tomllib
from collections.abc import Collection
from typing import Any

from chio_sandbox.kernel.errors import InputError
from chio_sandbox.sdk import text
from chio_sandbox.sdk.settings import Settings, blaming, checked_operations, resource_path
from chio_sandbox.supervisor.spec import GUARD_NAMES, Rule

MAX_BYTES = 256 << 10
MAX_ENTRIES = 1000

_VALUES = {
    "grant": ("expires", "max_calls", "budget"),
    "limits": ("memory", "pids", "timeout", "scratch", "log", "refusals"),
    "run": ("agent", "home"),
}
_LISTS = ("command", "env", "read", "write", "runtime", "no_guards")
_NOT_YET = ("models", "tools", "profiles")


def read_bytes(path: str, regular_only: bool = False) -> bytes:
    """`regular_only` is for files that a worker could have replaced with a FIFO, which would never end."""
    try:
        with open(os.open(path, os.O_RDONLY | (os.O_NONBLOCK if regular_only else 0)), "rb") as file:
            if regular_only and not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise InputError(f"{path}: not a regular file; remove it")
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: can't read the settings ({error.strerror}); check the path") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 10} KiB, which no settings need; check the path")
    return content


def parse(content: bytes, path: str, home: str) -> Settings:
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}; correct it there") from None
    settings = Settings(path, os.path.dirname(path), home)
    for name in _NOT_YET:
        if name in document:
            raise InputError(f"{path}: this version can't enforce [{name}]; remove that table")
    _table(document, path, known=("resources", "rules", *_VALUES))
    for name, folder in _table(document.get("resources", {}), f"{path}: resources").items():
        origin = f"{path}: resources.{name!r}"
        settings.declare(name, _string(folder, origin), origin)
    others = {"grant": ("resources",), "run": _LISTS}
    for section, names in _VALUES.items():
        table = _table(document.get(section, {}), f"{path}: {section}", known=(*names, *others.get(section, ())))
        for name in table.keys() & names:
            origin = f"{path}: {section}.{name}"
            settings.set_value(name, _string(table[name], origin) if section == "run" else table[name], origin)
    _read_grant(settings, document.get("grant", {}))
    _read_run(settings, document.get("run", {}))
    rules = document.get("rules", [])
    if not isinstance(rules, list) or len(rules) > MAX_ENTRIES:
        raise InputError(f"{path}: rules: start each rule with [[rules]], in double brackets; at most {MAX_ENTRIES}")
    settings.rules = [_read_rule(rule, path, f"{path}: rule {number}") for number, rule in enumerate(rules, 1)]
    return settings


def _read_grant(settings: Settings, grant: dict[str, Any]) -> None:
    where = f"{settings.source}: grant.resources"
    for prefix, operations in _table(grant.get("resources", {}), where).items():
        settings.allow(prefix, _strings(operations, f"{where}.{prefix!r}"), f"{where}.{prefix!r}")
    settings.limits_workspace |= grant.get("resources") == {}


def _read_run(settings: Settings, run: dict[str, Any]) -> None:
    origin = {name: f"{settings.source}: run.{name}" for name in _LISTS}
    items = {name: _strings(run.get(name, []), origin[name]) for name in _LISTS}
    settings.command = tuple(items["command"])
    for assignment in items["env"]:
        settings.set_variable(assignment, origin["env"])
    for guard in items["no_guards"]:
        settings.switch_off(guard, origin["no_guards"])
    for name, granted in (("read", {"read"}), ("write", {"read", "write"})):
        settings.host_paths += [(settings.host_path(path, origin[name]), frozenset(granted)) for path in items[name]]
    settings.runtime = [settings.host_path(path, origin["runtime"]) for path in items["runtime"]]


def _read_rule(value: object, path: str, origin: str) -> Rule:
    keys = ("name", "deny", "paths")
    rule = _table(value, origin, known=keys)
    for key in keys:
        if not rule.get(key):
            raise InputError(f"{origin}: {key} is missing or empty; a rule needs name, deny and paths")
    name = _string(rule["name"], f"{origin}: name")
    if name in (*GUARD_NAMES, "integrity", "kernel") or not name.isprintable() or len(name) > 100:
        raise InputError(f"{origin}: {name[:100]!r} can't be a rule's name; choose a short one that no guard has")
    with blaming(origin):
        denied = checked_operations(_strings(rule["deny"], f"{origin}: deny"))
        return Rule(name, denied, tuple(map(resource_path, _strings(rule["paths"], f"{origin}: paths"))), path)


def _table(value: object, origin: str, known: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict) or len(value) > MAX_ENTRIES:
        raise InputError(f"{origin}: expected a table of at most {MAX_ENTRIES} keys and values")
    for key in value:
        if known is not None and key not in known:
            raise InputError(f"{origin}: unknown key {key!r}; {text.choices(key, list(known))}")
    return value


def _string(value: object, origin: str) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise InputError(f"{origin}: expected text in quotes")
    return value


def _strings(value: object, origin: str) -> list[str]:
    if not isinstance(value, list) or len(value) > MAX_ENTRIES:
        raise InputError(f'{origin}: expected a list in square brackets, such as ["a", "b"], of at most {MAX_ENTRIES}')
    return [_string(item, origin) for item in value]
