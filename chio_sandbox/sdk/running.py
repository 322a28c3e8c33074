"""What `chio-run` does."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from chio_sandbox.sdk import describe, summary
from chio_sandbox.sdk.log_copy import LogCopy
from chio_sandbox.sdk.resolve import resolve
from chio_sandbox.store.state import StateFolder
from chio_sandbox.supervisor.plan import make_plan
from chio_sandbox.supervisor.streams import plan_streams

_REFUSED = 1


class PreparedRun:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = flags
        self._streams = plan_streams()
        self._state = StateFolder.from_environment(os.environ)
        self._resolved = resolve(flags, os.environ, self._state)
        self._plan = make_plan(self._resolved.spec, self._state, os.environ)
        asked = flags.get("receipts")
        self._copy = None if asked is None else LogCopy(asked, self._plan, self._state)
        self.notices = self._resolved.notices

    def plan_lines(self) -> Iterator[str]:
        return describe.plan_lines(self._plan)

    def run(self, say: Callable[[str], None]) -> int:
        """Becomes the supervisor, and returns the exit status."""
        from chio_sandbox.supervisor.run import supervise

        flags, copy = self._flags, self._copy
        if copy:
            copy.prepare()
        outcome = supervise(self._plan, self._state, self._streams)
        if ending := summary.ending(self._plan.spec, outcome):
            say(ending)
        fails = bool(flags.get("fail_on_deny") and outcome.tally.refused)
        has_news = outcome.tally.refused or outcome.ended_by not in ("no_exec", "no_start", "failure")
        if fails or (has_news and not flags.get("quiet")):
            for line in summary.lines(self._resolved, self._plan, outcome):
                say(line)
        if copy:
            copy.write(outcome.log)
        return outcome.status or (_REFUSED if fails else 0)
