"""A launch plan and a workspace's settings, for people to read."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from chio_sandbox.linux import cgroup
from chio_sandbox.sdk import units
from chio_sandbox.sdk.settings import Settings
from chio_sandbox.sdk.text import quoted, shown
from chio_sandbox.supervisor.environment import HOME
from chio_sandbox.supervisor.plan import Plan

_LABEL_WIDTH = 11
_SHOWN_AS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("expires", "timeout"), units.show_duration),
    **dict.fromkeys(("memory", "scratch", "log"), units.show_size),
    "budget": units.show_money,
}


def plan_lines(plan: Plan) -> Iterator[str]:
    spec, limits = plan.spec, plan.spec.limits
    width = max(map(len, spec.grant), default=0)
    limiter = "cgroup" if limits.memory and cgroup.is_delegated() else "polling watchdog"
    sections = {
        "command": [" ".join(map(quoted, spec.command))],
        "start in": [spec.cwd],
        "agent": [spec.agent],
        "grant": [f"{prefix:{width}}  {', '.join(sorted(ops))}" for prefix, ops in spec.grant.items()] or ["no files"],
        "expires": [f"in {units.show_duration(spec.expires)}"],
        "calls": ["no limit" if spec.max_calls is None else f"at most {spec.max_calls}"],
        "budget": [] if spec.budget_cents is None else [units.show_money(spec.budget_cents)],
        "guards": [", ".join(("integrity", *spec.guards))],
        "rules": [
            f"{rule.name}: no {' or '.join(sorted(rule.deny))} in {', '.join(rule.paths)}" for rule in spec.rules
        ],
        "resources": [
            f"{resource.name} is {resource.host}, shown at {place}" for place, resource in plan.shown.items()
        ],
        "runtime": sorted((*plan.runtime.folders, *plan.runtime.files)),
        "scratch": [f"{', '.join(plan.scratch)}: private, {units.show_size(limits.scratch)} in all"],
        "home": [f"{HOME} is kept as {spec.home}"] if spec.home else [],
        "network": ["a private loopback, and nothing else"],
        "variables": [" ".join(sorted(plan.variables))],
        "limits": [
            f"memory: {f'{units.show_size(limits.memory)}, by a {limiter}' if limits.memory else 'no limit'}",
            f"pids: {limits.pids}",
            f"timeout: {units.show_duration(limits.timeout) if limits.timeout else 'none'}",
            f"receipt log: {units.show_size(limits.log)}, or {limits.refusals} refusals",
        ],
    }
    return _table(sections.items())


def widening_lines(settings: Settings) -> Iterator[str]:
    """What a file can do only once it is trusted."""
    sections = {
        "declares": [f"{name} as {folder.path}" for name, folder in settings.resources.items()],
        "grants": [
            *(f"{prefix}: {', '.join(sorted(operations))}" for prefix, operations, _ in settings.allowances),
            *(f"{path.path}: {', '.join(sorted(operations))}" for path, operations in settings.host_paths),
        ],
        "runtime": [path.path for path in settings.runtime],
        "variables": [name if value is not None else f"{name}, from you" for name, value in settings.variables.items()],
        "guards off": settings.guards_off,
        "command": [" ".join(map(quoted, settings.command))] if settings.command else [],
        "sets": [f"{name} = {_SHOWN_AS.get(name, str)(value)}" for name, value in sorted(settings.values.items())],
    }
    return _table(sections.items())


def _table(sections: Iterable[tuple[str, list[str]]]) -> Iterator[str]:
    for label, rows in sections:
        for number, row in enumerate(rows):
            yield f"{'' if number else label:{_LABEL_WIDTH}}{shown(row)}"
