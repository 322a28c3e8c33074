"""What a run needs of the layers above the supervisor."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from msgspec import Struct

from chio_sandbox.supervisor.outcome import Outcome, Overtaken

if TYPE_CHECKING:
    import socket

    from chio_sandbox.brokers.files.undo import UndoRecorder
    from chio_sandbox.brokers.launcher import Table
    from chio_sandbox.planning.plan import Plan
    from chio_sandbox.planning.spec import RunSpec
    from chio_sandbox.store.interfaces import Question
    from chio_sandbox.store.store import Store
    from chio_sandbox.supervisor.launcher_process import LauncherProcess
    from chio_sandbox.supervisor.session import Authority
    from chio_sandbox.supervisor.widening import Questions, Widening


class Hooks(Struct, frozen=True):
    say: Callable[[str], None]
    on_launch: Callable[[Outcome], None]
    on_asking: Callable[[Question], None]
    on_overtaken: Callable[[Overtaken], None]
    serve_worker: Callable[[Authority, socket.socket], None]  # one connection to the control socket
    keeping: Callable[[RunSpec, str, Store], AbstractContextManager[UndoRecorder | None]]  # for undo, by the run's id
    asking: Callable[[Widening], Questions]  # for --ask
    programs: Callable[[Plan, dict[str, str]], Table]  # what the supervisor may start, given the variables for that
    on_launcher: Callable[[LauncherProcess], None]
    output_dirs: tuple[str, ...] = ()  # where the caller writes after the run, when the supervisor is confined
