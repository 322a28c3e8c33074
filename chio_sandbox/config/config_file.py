"""Reading the TOML schema that the user's file, --config, runners and a workspace's chio.toml all share."""

import os
import stat
from collections.abc import Collection
from hashlib import sha256
from typing import Any

from chio_sandbox.config import allowances
from chio_sandbox.config.settings import Settings, error_context
from chio_sandbox.config.toml_values import MAX_ENTRIES, boolean, string, strings, table
from chio_sandbox.confine.launch import HomeFile, ResumeSettings
from chio_sandbox.errors import InputError
from chio_sandbox.guards import GUARD_NAMES
from chio_sandbox.kernel.tokens.grant_rules import Rule

MAX_BYTES = 256 << 10

_VALUES = {
    "grant": ("expires", "max_calls", "budget"),
    "limits": ("memory", "pids", "timeout", "scratch", "log", "reserve", "refusals", "subworkers"),
    "run": ("agent", "home", "approval_timeout", "backend"),
}
_LISTS = ("command", "env", "read", "write", "runtime", "no_guards")
_WIRING = ("tool_entry", "instructions", "sign_in")
_KEYS = {
    **_VALUES,
    "grant": (*_VALUES["grant"], "resources", "delegable", "require_proof"),
    "run": (*_VALUES["run"], *_LISTS, *_WIRING, "ask", "publish", "profile", "files", "seed", "resume"),
}
_BY_NAME = ("models", "tools", "credentials", "profiles", "gate", "people", "private", "labels")


def read(path: str, home: str) -> Settings:
    return parse(read_bytes(path), path, home)


def read_bytes(path: str, regular_only: bool = False) -> bytes:
    """`regular_only` is for files that a worker could have replaced with a FIFO, which would never end."""
    try:
        with open(os.open(path, os.O_RDONLY | (os.O_NONBLOCK if regular_only else 0)), "rb") as file:
            if regular_only and not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise InputError(f"{path}: not a regular file", "remove it")
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: can't read the settings ({error.strerror})", "check the path") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 10} KiB, which no settings need", "check the path")
    return content


def parse(content: bytes, path: str, home: str) -> Settings:
    from chio_sandbox.config.toml_reading import document_in  # a run with no settings file loads no tomllib

    settings = from_document(document_in(content, path), path, os.path.dirname(path), home)
    settings.digest = sha256(content).hexdigest()
    return settings


def from_document(document: dict[str, Any], path: str, base: str, home: str) -> Settings:
    from chio_sandbox.config import named_tables

    settings = Settings(path, base, home)
    _section(document, path, known=("resources", "rules", *_VALUES, *_BY_NAME))
    for kind in filter(document.__contains__, _BY_NAME):
        for name, value in table(document[kind], f"{path}: {kind}").items():
            named_tables.read_entry(settings, kind, name, value)
    for name, directory in _section(document.get("resources", {}), f"{path}: resources").items():
        origin = f"{path}: resources.{name!r}"
        settings.declare(name, string(directory, origin), origin)
    for section, names in _VALUES.items():
        values = _section(document.get(section, {}), f"{path}: {section}", known=_KEYS[section])
        for name in filter(values.__contains__, names):
            origin = f"{path}: {section}.{name}"
            settings.set_value(name, string(values[name], origin) if section == "run" else values[name], origin)
    stated = (document, *(document.get(section, {}) for section in _VALUES))
    settings.keys = {key for each in stated for key, value in each.items() if value} - {"grant", "resources"}
    settings.keys |= {"resource"} if settings.resources else set()
    _read_grant(settings, document.get("grant", {}))
    _read_run(settings, document.get("run", {}))
    rules = document.get("rules", [])
    if not isinstance(rules, list) or len(rules) > MAX_ENTRIES:
        raise InputError(f"{path}: rules: start each rule with [[rules]], in double brackets", f"at most {MAX_ENTRIES}")
    settings.rules = [_read_rule(rule, path, f"{path}: rule {number}") for number, rule in enumerate(rules, 1)]
    return settings


def _read_grant(settings: Settings, grant: dict[str, Any]) -> None:
    where = f"{settings.source}: grant.resources"
    for prefix, operations in _section(grant.get("resources", {}), where).items():
        settings.allow(prefix, strings(operations, f"{where}.{prefix!r}"), f"{where}.{prefix!r}")
    settings.limits_workspace |= grant.get("resources") == {}
    settings.is_delegable, settings.needs_proof = (
        boolean(grant.get(name, False), f"{settings.source}: grant.{name}") for name in ("delegable", "require_proof")
    )


def _read_run(settings: Settings, run: dict[str, Any]) -> None:
    origin = {name: f"{settings.source}: run.{name}" for name in _LISTS}
    items = {name: strings(run.get(name, []), origin[name]) for name in _LISTS}
    settings.command = tuple(items["command"])
    for assignment in items["env"]:
        settings.set_variable(assignment, origin["env"])
    for guard in items["no_guards"]:
        settings.switch_off(guard, origin["no_guards"])
    for name, granted in (("read", {"read"}), ("write", {"read", "write"})):
        settings.host_paths += [(settings.host_path(path, origin[name]), frozenset(granted)) for path in items[name]]
    settings.runtime = [settings.host_path(path, origin["runtime"]) for path in items["runtime"]]
    if "ask" in run:
        settings.values["ask"] = boolean(run["ask"], f"{settings.source}: run.ask")
    where, ports = f"{settings.source}: run.publish", run.get("publish", [])
    for each in strings([*map(str, ports)] if isinstance(ports, list) else ports, where):
        settings.publish(each, where)
    if run.keys() & _WIRING:
        from chio_sandbox.config import wiring

        settings.wiring = wiring.read(run, settings.source, _in_home)
    if "profile" in run:
        where = f"{settings.source}: run.profile"
        settings.use_profile(string(run["profile"], where), where)
    for kind in ("seed", "files"):
        for path, content in table(run.get(kind, {}), f"{settings.source}: run.{kind}").items():
            where = f"{settings.source}: run.{kind}.{path!r}"
            settings.home_files.append(HomeFile(_in_home(path, where), string(content, where), kind == "files"))
    if "resume" in run:
        settings.resume = _read_resume(run["resume"], settings.command, f"{settings.source}: run.resume")


def _read_resume(value: object, command: tuple[str, ...], origin: str) -> ResumeSettings:
    stated = dict(table(value, origin, ResumeSettings.__struct_fields__))
    if not (stated.get("command", command) and "directory" in stated and "arguments" in stated):
        raise InputError(f"{origin}: a key is missing", "it needs directory and arguments, and run.command beside it")
    directory = _in_home(string(stated.pop("directory"), where := f"{origin}.directory"), where)
    lists = {name: tuple(strings(words, f"{origin}.{name}")) for name, words in stated.items()}
    return ResumeSettings(directory=directory, **{"command": command, "headless": lists["arguments"], **lists})


def _in_home(path: str, origin: str) -> str:
    if "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise InputError(f"{origin}: not a file in HOME", "write its path from there, such as .config/tool.toml")
    return path


def _read_rule(value: object, path: str, origin: str) -> Rule:
    keys = ("name", "deny", "paths")
    rule = _section(value, origin, known=(*keys, "when", "unless"))
    for key in keys:
        if not rule.get(key):
            raise InputError(f"{origin}: {key} is missing or empty", "a rule needs name, deny and paths")
    name = string(rule["name"], f"{origin}: name")
    if name in (*GUARD_NAMES, "integrity", "kernel") or not name.isprintable() or len(name) > 100:
        raise InputError(
            f"{origin}: {name[:100]!r} can't be a rule's name", "choose a short, printable one that no guard has"
        )
    deny, listed = strings(rule["deny"], f"{origin}: deny"), strings(rule["paths"], f"{origin}: paths")
    if "invoke" in deny or rule.keys() - keys or any(each.startswith("/tools/") for each in listed):
        from chio_sandbox.config import tool_settings

        return tool_settings.read_rule(Rule(name, frozenset(deny), tuple(listed), path), rule, origin)
    with error_context(origin):
        denied = allowances.checked_operations(deny, allowances.FILE_OPERATIONS)
        named = tuple(map(allowances.resource_path, listed))
        if brokered := next(filter(allowances.is_brokered, named), None):
            raise InputError(
                f"{brokered} is not a file", "rules are about files and /tools, and a profile narrows the rest"
            )
        return Rule(name, denied, named, path)


def _section(value: object, origin: str, known: Collection[str] | None = None) -> dict[str, Any]:
    return table(value, origin, known, belongs={key: section for section, keys in _KEYS.items() for key in keys})
