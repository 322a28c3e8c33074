"""Rendering the templates. The page's security policy lets it load nothing, and run only its own style and script."""

import base64
import hashlib
import re
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from chio_sandbox import __version__
from chio_sandbox.config import units
from chio_sandbox.errors import FormatError
from chio_sandbox.ids import shortened
from chio_sandbox.kernel import money, paths
from chio_sandbox.records.report import charts
from chio_sandbox.records.report.activity import Activity
from chio_sandbox.records.report.formats import dollars, elapsed, elided, moment
from chio_sandbox.records.report.grants import GrantNode
from chio_sandbox.records.verified_runs import PastRun
from chio_sandbox.text import plural, shown

START = "<!doctype html><!-- chio-sandbox report -->"
_POLICY = (
    "default-src 'none'; style-src {style}; script-src {script}; img-src data:; base-uri 'none'; form-action 'none'"
)


def render(runs: Sequence[PastRun], activity: Activity, grants: GrantNode | None, key: str) -> str:
    style, script = _source("page.css"), _source("page.js")
    faults = (run.verdict for run in runs if run.verdict.problem)
    page = _filled(
        security_policy=_POLICY.format(style=_hash(style), script=_hash(script)),
        style=style,
        script=script,
        version=__version__,
        key=key,
        runs=runs,
        activity=activity,
        grants=grants,
        budget=_budget(runs[0]),
        faults=sorted(faults, key=lambda verdict: verdict.status != "tampered"),
        services=sorted(activity.services.items(), key=lambda item: (-item[1].spent, -item[1].calls)),
        file_tree=_file_tree(activity),
    )
    return f"{START}\n{page}\n"


def without_script(template: str, **values: object) -> str:
    style = _source("page.css")
    policy = _POLICY.format(style=_hash(style), script="'none'")
    page = _environment().get_template(template).render(values, security_policy=policy, style=style)
    return f"<!doctype html>\n{page}\n"


def _filled(**values: object) -> str:
    try:
        return _environment().get_template("page.html").render(values)
    except jinja2.UndefinedError as error:
        raise FormatError(f"a receipt lacks what the report needs: {error}", "upgrade chio-sandbox") from None


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        # The templates' own line breaks would show as spaces, and within <code> as breaks.
        loader=jinja2.FunctionLoader(lambda name: re.sub(r"\n\s*", "", _source(name))),
        autoescape=True,
        # Escaping leaves control and bidi characters alone. A macro's output has been through this already.
        finalize=lambda value: value if hasattr(value, "__html__") else shown(str(value)),
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {each.__name__: each for each in (dollars, elapsed, elided, moment, plural, shortened)}
    environment.globals.update(
        charts=charts, duration=units.show_duration, from_wire=paths.from_wire, number="{:,}".format
    )
    return environment


def _source(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text("utf-8")


def _hash(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


def _budget(run: PastRun) -> int | None:
    try:
        cents = run.budget_cents
    except (KeyError, FormatError):
        return None
    return None if cents is None else cents * money.PER_CENT


def _file_tree(activity: Activity) -> list[tuple[str, list[str | int]]]:
    """Each directory's path with its names and their marks. The script makes elements only for what is open."""
    directories: dict[str, list[str | int]] = {}
    for name, marks in activity.files.items():
        directory, _, last = shown(name).rpartition("/")
        directories.setdefault(directory, []).extend((last, marks))
    return list(directories.items())
