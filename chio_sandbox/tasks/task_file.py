"""Reading a file of tasks: JSON objects, one after another as in JSON Lines, or in an array."""

import inspect
import json
import os
import re
import sys
from collections import Counter
from typing import Any

from chio_sandbox.errors import InputError, at_origin
from chio_sandbox.tasks import checkouts
from chio_sandbox.tasks.task import Task
from chio_sandbox.text import choices

_MAX_BYTES = 64 << 20
_EXAMPLE = 'write each task like {"project": "app", "command": ["make", "test"]}, on a line of its own'
_MEMBERS = list(inspect.signature(Task).parameters)
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks


def read(path: str) -> list[Task]:
    """A project's relative path starts at the file's directory. "-" is standard input."""
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path}: larger than {_MAX_BYTES >> 20} MiB", "split it")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text", "save it as UTF-8") from None
    decoder, end = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=str), 0
    tasks: list[Task] = []
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
            for each in value if isinstance(value, list) else [value]:
                tasks.append(_task(each, os.path.dirname(path)))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid JSON: {str(error)[:200]}", _EXAMPLE) from None
        except InputError as error:
            line = text.count("\n", 0, start) + 1
            place = "" if text[start] == "[" else f" (line {line})"
            raise at_origin(f"{path}: task {len(tasks) + 1}{place}", error) from None
    if not tasks:
        raise InputError(f"{path} holds no task", _EXAMPLE)
    return tasks


def _task(members: object, directory: str) -> Task:
    if not isinstance(members, dict):
        raise InputError("not an object", _EXAMPLE)
    for name in members:
        if name not in _MEMBERS:
            raise InputError(f"a task has no member {name[:80]!r}", choices(name[:80], _MEMBERS))
    if not isinstance(project := members.get("project"), str) or not project.strip():
        raise InputError("it names no project", _EXAMPLE)
    if not checkouts.is_url(project):
        members["project"] = os.path.join(os.path.abspath(directory), os.path.expanduser(project))
    return Task(**members)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InputError(f"{name[:80]!r} is given twice", "keep one")
    return dict(pairs)
