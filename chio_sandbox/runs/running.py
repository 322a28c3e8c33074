"""What `chio-run` does. An import in a function is one that a plain run needs late, or never."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from chio_sandbox.config.options import RunOptions
from chio_sandbox.confine.streams import StreamPlan, plan_streams
from chio_sandbox.diagnostics.summary import summary
from chio_sandbox.errors import ChioError, InputError
from chio_sandbox.kernel.tokens.rights import DELEGATE
from chio_sandbox.planning.plan import Plan
from chio_sandbox.planning.planner import make_plan
from chio_sandbox.planning.spec import NEW_FORK, RunSpec
from chio_sandbox.policy.resolve import resolve
from chio_sandbox.store import journals
from chio_sandbox.store.state_dir import StateDir, take_turn_to_tidy
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import resumable
from chio_sandbox.supervisor.hooks import Hooks
from chio_sandbox.supervisor.outcome import Outcome, Overtaken
from chio_sandbox.supervisor.run import supervise
from chio_sandbox.text import shown

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.undo import UndoRecorder
    from chio_sandbox.brokers.launcher import Table
    from chio_sandbox.store.interfaces import Question
    from chio_sandbox.supervisor.launcher_process import LauncherProcess
    from chio_sandbox.supervisor.session import Authority
    from chio_sandbox.supervisor.widening import Questions, Widening

Say = Callable[[str], None]

_REFUSED = 1


class PreparedRun:
    def __init__(self, options: RunOptions) -> None:
        if options.fork and options.in_fork:
            raise InputError("--fork makes a new fork and --in-fork uses an existing one", "keep one of them")
        self._streams = plan_streams()
        self._state = StateDir.from_environment(os.environ)
        resumption = None
        if options.resume is not None:
            from chio_sandbox.runs.resuming import Resumption

            resumption = Resumption(options, os.environ, self._state)
            options = resumption.options
        self._resolved = resolve(options, os.environ, self._state)
        if self._resolved.spec.fork == NEW_FORK:
            options = replace(options, fork=True, in_fork=None)
            self._resolved = resolve(options, os.environ, self._state)
        self._options = options
        settled: list[str] = []
        if journals.uncommitted(self._state):
            from chio_sandbox.changes.apply.recovery import make_whole

            make_whole(self._state, (each.host for each in self._resolved.spec.resources), settled.append)
            self._resolved = resolve(options, os.environ, self._state)  # the settings may have been half applied too
        if resumption:
            self._resolved = resumption.completed(self._resolved, options.fork)
        elif self._resolved.spec.home:
            from chio_sandbox.runs.conversations import begun

            self._resolved = replace(self._resolved, spec=begun(self._resolved.spec, self._state, options.fork))
        self._plan = make_plan(self._resolved.spec, self._state, os.environ)
        self._has_launched = False
        self._copy = None
        if (asked := options.receipts) is not None:
            from chio_sandbox.records.log_copy import LogCopy

            self._copy = LogCopy(asked, self._plan, self._state)
        self.notices = [*settled, *self._resolved.notices]
        self.outcome: Outcome | None = None
        self.ending: str | None = None  # why the run ended, if that needs saying

    def plan_lines(self) -> Iterator[str]:
        from chio_sandbox.diagnostics import describe

        return describe.plan_lines(self._in_fork(NEW_FORK) if self._options.fork else self._plan)

    def run(self, say: Say, on_launch: Callable[[Outcome], None] = lambda outcome: None) -> int:
        """Becomes the supervisor, and returns the exit status."""
        options, copy = self._options, self._copy
        if copy:
            copy.prepare()
        outputs = copy.directories if copy else ()

        def launched(outcome: Outcome) -> None:
            resumable.keep(self._state, options, self._resolved, self._plan, outcome)
            self._has_launched = True
            on_launch(outcome)

        with self._using_home(), self._new_fork() if options.fork else nullcontext(self._plan) as plan:
            self.outcome = outcome = supervised(plan, self._state, self._streams, say, launched, outputs)
        self.ending = summary.ending(plan.spec, outcome)
        if self.ending:
            say(self.ending)
        fails = bool(options.fail_on_deny and outcome.refused)
        has_news = outcome.refused or outcome.ended_by not in ("no_exec", "no_start", "failure", "refused")
        has_news = has_news or (outcome.ended_by == "no_exec" and bool(outcome.notes))  # one may say why
        if fails or (has_news and not options.quiet):
            for line in summary.lines(self._resolved, plan, outcome):
                say(line)
        from chio_sandbox.changes.undo.keeping import afterwards

        for line in afterwards(self._state, outcome.run, options.quiet):
            say(line)
        if outcome.held_back and not options.quiet:
            from chio_sandbox.changes.quarantine import telling

            say(telling.line(plan.spec, outcome.held_back))
        for line in filter(None, (self._about_fork(plan.spec.fork, outcome), resumable.advice(plan, outcome))):
            if not options.quiet:
                say(line)
        if copy:
            copy.write(outcome.log, say)
        if take_turn_to_tidy(self._state):
            from chio_sandbox.admin import auto_gc

            auto_gc.tidy(self._state, say)
        return outcome.status or (_REFUSED if fails else 0)

    def _using_home(self) -> AbstractContextManager[None]:
        if not self._plan.kept_home:
            return nullcontext()
        from chio_sandbox.store import homes

        return homes.using(self._state, self._plan.kept_home)

    def _about_fork(self, fork: str | None, outcome: Outcome) -> str | None:
        """Removes a fork that this run made, and left unchanged."""
        if fork and self._options.fork:
            from chio_sandbox.runs import unchanged_forks

            if unchanged_forks.drop(self._state, fork, outcome.run):
                return "the project is untouched, and the fork had no changes, so it is not kept"
        cure = f"chioctl diff {fork}, then apply or discard"
        return fork and f"the project is untouched, and the work is in fork {fork}: {cure}"

    @contextmanager
    def _new_fork(self) -> Iterator[Plan]:
        from chio_sandbox.store import forks

        fork = forks.create(self._state, self._plan.spec.workspace)
        try:
            yield self._in_fork(fork.id)
        except ChioError:
            from chio_sandbox.changes.forks.fork_commands import discard

            if not self._has_launched:  # else it may hold work
                discard(self._state, fork)
            raise

    def _in_fork(self, fork: str) -> Plan:
        return replace(self._plan, spec=replace(self._plan.spec, fork=fork))


def supervised(
    plan: Plan,
    state: StateDir,
    streams: StreamPlan,
    say: Say,
    on_launch: Callable[[Outcome], None],
    output_dirs: tuple[str, ...] = (),
) -> Outcome:
    launchers: list[LauncherProcess] = []  # at most one

    def programs(plan: Plan, environ: dict[str, str]) -> "Table":
        table = notifier.programs(environ) if notifier else {}
        if plan.spec.granted(DELEGATE):
            from chio_sandbox.runs import coordinating

            table |= coordinating.programs(plan, environ)
        return table

    def serve_worker(authority: "Authority", connection: socket.socket) -> None:
        from chio_sandbox.runs.coordinating import serve

        serve(authority, connection, launchers, say)

    def keeping(spec: RunSpec, run: str, store: Store) -> AbstractContextManager["UndoRecorder | None"]:
        from chio_sandbox.changes.undo import keeping

        return keeping.keeping(spec, run, store, say)

    def on_overtaken(change: Overtaken) -> None:
        from chio_sandbox.changes.quarantine import telling

        say(telling.overtaken(plan.spec, change))

    def asking(widening: "Widening") -> "Questions":
        from chio_sandbox.runs.asking import Asker

        return Asker(widening)

    def on_asking(asked: "Question") -> None:
        if asked.tier == "grant":  # no id, since a worker could redraw the words beside it
            question = f"{asked.summary} {asked.preview}".rstrip()
            say(f"waiting for approval to {question}; answer in another terminal with: chioctl approve --watch")
        else:
            say(f"waiting for approval to {asked.summary}; answer with: chioctl approve {asked.id} [--deny]")

    notifier = None
    if plan.spec.ask and streams.is_interactive:  # the screen is the command's
        from chio_sandbox.runs.notifying import Notifier

        notifier = Notifier(plan, launchers, say)
    hooks = Hooks(
        say,
        on_launch,
        notifier.notify if notifier else on_asking,
        on_overtaken,
        serve_worker,
        keeping,
        asking,
        programs,
        launchers.append,
        output_dirs,
    )
    return supervise(plan, state, streams, hooks)


def say_to_parent(message: str) -> None:
    """A coordinator reads it, or the tool broker, which shows the user the last of it if the server fails."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"chio-run: {shown(message)}\n"))
