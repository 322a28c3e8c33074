"""Which conversation an agent finds in its kept home, and the command with which it goes on.

Agents can continue their latest conversation, but can't be told which run's that should be. So each new run gets a
directory of its own for them (`confine/home.py`), and no name or text that a worker wrote is ever read.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from chio_sandbox.config import bundled, config_file
from chio_sandbox.confine.launch import CONVERSATIONS, SESSION, SHARED_CONVERSATION, ResumeSettings
from chio_sandbox.errors import InputError, StateError
from chio_sandbox.kernel import paths
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.store import forks
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import resumable
from chio_sandbox.supervisor.resumable import Resumable

_DEFAULT_PROMPT = "Continue."


def begun(spec: RunSpec, state: StateDir, in_new_fork: bool) -> RunSpec:
    """For a run with a kept home and no --resume. If it asks its agent to continue, it must be where the work is."""
    how = spec.resume if spec.resume and spec.resume.command[0] == spec.command[0] else None
    conversation = os.urandom(8).hex()
    agent = how or _runner_named(spec.command[0])
    if agent and _has_any(spec.command[1:], agent.own) and (found := _latest(spec, state)):
        run, conversation = found
        if run.fork and run.fork != spec.fork:
            said = f"the last conversation was in fork {run.fork}, and this would continue it in"
            here = "another" if spec.fork or in_new_fork else "the project itself"
            if forks.exists(state, run.fork):
                is_resumable = os.path.exists(state.resumable(run.id))
                cure = f"'chio-run --resume {run.id}'" if is_resumable else f"--in-fork {run.fork}"
                raise InputError(f"{said} {here}", f"to go on where its work is, use {cure}")
            if not (spec.fork or in_new_fork):
                raise InputError(f"{said} {here}", "that fork has gone, so add --fork for a new one")
    return replace(spec, conversation=conversation if how else None)


def resumed(spec: RunSpec, state: StateDir, last: Resumable, words: Sequence[str]) -> RunSpec:
    """`words` are those after "--"."""
    if (how := spec.resume) is None:
        raise InputError(f"the settings of run {last.run} no longer say how to resume", "put [run.resume] back")
    spec = replace(spec, conversation=last.conversation)
    if not words and not _has_begun(spec, state, last.conversation):  # "continue" would lose the task
        return replace(spec, command=last.command)
    if tuple(words) == SESSION:
        return replace(spec, command=SESSION)
    if _has_any(words, how.own):
        return replace(spec, command=(*how.command, *words))
    old = last.command[1:]
    start, (kept, rest) = how.arguments, _parted(words, how.keep)
    # An option such as -p or -f FILE stays as it was typed. A subcommand is part of `headless` already.
    has_own_option = _has_any([word for word in words if word.startswith("-")], how.headless_if)
    if not has_own_option and _has_any((*old, *words), how.headless_if):
        start, rest = how.headless, [word for word in rest if word not in how.headless_if] or [_DEFAULT_PROMPT]
    return replace(spec, command=(*how.command, *start, *rest, *(kept or _parted(old, how.keep)[0])))


def _runner_named(program: str) -> ResumeSettings | None:
    """An agent may be started without its runner. To other programs, such as git, --continue means something else."""
    path = f"{bundled.directory('runners')}/{os.path.basename(program)}.toml"
    return config_file.read(path, "/").resume if os.path.isfile(path) else None


def _latest(spec: RunSpec, state: StateDir) -> tuple[RunStatus, str] | None:
    """The last run of this program in this home, and its conversation. One in this very fork comes first."""
    if not os.path.isdir(state.kept_home(spec.workspace, spec.home or "")):
        return None
    with Store(state) as store:
        runs = [run for run in reversed(store.runs.on_computer(spec.workspace)) if not run.parent]
    for run in sorted(runs, key=lambda run: not spec.fork or run.fork != spec.fork):
        if not f"{paths.from_wire(run.command or '')} ".startswith(f"{spec.command[0]} "):
            continue
        record = None
        with suppress(StateError):
            record = resumable.read(state, run.id)
        if record is None:  # 0.1.0 kept none, and its runners named their agents and homes alike
            if run.agent == spec.agent and run.allowed:
                return run, SHARED_CONVERSATION
        elif record.home == spec.home and (not record.conversation or _has_begun(spec, state, record.conversation)):
            return run, record.conversation or SHARED_CONVERSATION
    return None


def _has_begun(spec: RunSpec, state: StateDir, conversation: str | None) -> bool:
    with suppress(OSError):
        return bool(os.listdir(f"{state.kept_home(spec.workspace, spec.home or '')}/{CONVERSATIONS}/{conversation}"))
    return False


def _has_any(words: Sequence[str], names: Sequence[str]) -> bool:
    return any(word.partition("=")[0] in names for word in words)


def _parted(words: Sequence[str], names: Sequence[str]) -> tuple[list[str], list[str]]:
    """These options with their values, and the other words."""
    named: list[str] = []
    others: list[str] = []
    for word, previous in zip(words, ("", *words), strict=False):
        (named if previous in names or _has_any([word], names) else others).append(word)
    return named, others
