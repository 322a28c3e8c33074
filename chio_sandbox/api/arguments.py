"""Turning the API's arguments into chio-run's options, so that both are checked by the same code."""

import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import TypedDict

from msgspec.structs import replace

from chio_sandbox.api.usd import USD
from chio_sandbox.config.options import RunOptions

Duration = str | int | float | timedelta  # a number is seconds
Amount = USD | int | float | str | Decimal
Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Operations = str | Iterable[str]
Resources = (
    Mapping[Path, Operations] | Mapping[str, Operations]
)  # to a type checker, the second is no case of the first


class Bounds(TypedDict, total=False):
    """What a grant says beside its agent."""

    resources: Resources | None
    budget: Amount | None
    expires_in: Duration | None
    max_calls: int | None
    delegable: bool
    require_proof: bool


def with_bounds(options: RunOptions, bounds: Bounds) -> RunOptions:
    resources, budget = bounds.get("resources"), bounds.get("budget")
    listed = {name: [ops] if isinstance(ops, str) else list(ops) for name, ops in (resources or {}).items()}
    return replace(
        options,
        allow=tuple(f"{os.fspath(name)}:{','.join(operations)}" for name, operations in listed.items() if operations),
        ignores_granting_files=resources is not None,
        budget=None if budget is None else str(USD(budget).amount),
        expires=duration(bounds.get("expires_in")),
        max_calls=bounds.get("max_calls"),
        delegable=bounds.get("delegable", False),
        require_proof=bounds.get("require_proof", False),
    )


def absolute(given: Paths) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in listed)


def names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def duration(value: Duration | None) -> str | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return seconds if seconds is None or isinstance(seconds, str) else f"{seconds:.3f}s"
