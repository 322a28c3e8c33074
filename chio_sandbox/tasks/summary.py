"""The HTML page about a batch, in the report's style. It has no script, and shows only a part of long texts."""

import os
import pathlib
import re
import shlex

from chio_sandbox.api.usd import USD
from chio_sandbox.records.report import page
from chio_sandbox.records.report.formats import dollars
from chio_sandbox.tasks.messages import DIFF, STDERR, STDOUT, Batch
from chio_sandbox.tasks.result import TaskResult, counted

_EXCERPT_BYTES = 2000
_MAX_ROWS = 2000
_TONES = {"ok": "good", "failed": "bad", "lost": "bad", "error": "bad", "unverified": "bad"}


def render(batch: Batch, budget: USD | None, results: list[TaskResult]) -> str:
    return page.without_script(
        "tasks.html",
        batch=batch,
        budget=budget,
        results=results,
        rows=sorted(results, key=lambda result: (result.status == "ok", not result.lost, not result.run))[:_MAX_ROWS],
        counts=counted(results),
        spent=sum((result.spent_in_all for result in results), USD(0)),
        tones=_TONES,
        excerpts=_excerpts,
        joined=shlex.join,
        usd=lambda amount: dollars(amount._nanos),
    )


def _excerpts(directory: pathlib.Path) -> list[tuple[str, list[str], bool]]:
    """Each file's name, its lines, and whether they are all. Of a patch they are the first, and of output the last."""
    found = []
    for name in (STDOUT, STDERR, DIFF):
        if (path := directory / name).exists() and (size := path.stat().st_size):
            with open(path, "rb") as file:
                text = os.pread(file.fileno(), _EXCERPT_BYTES, 0 if name == DIFF else max(size - _EXCERPT_BYTES, 0))
            plain = re.sub(r"\x1b\[[0-9;]*m", "", text.decode(errors="surrogateescape"))  # colours
            found.append((name, re.split(r"\r?\n", plain.expandtabs(4).rstrip("\r\n")), size <= _EXCERPT_BYTES))
    return found
