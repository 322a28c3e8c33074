"""Where the paths that are granted during a run appear in the worker's view."""

import os
import shlex

from msgspec.structs import replace

from chio_sandbox.brokers.files.view import View, ViewEntry
from chio_sandbox.confine.launch import CONTROL_DIR, HOME
from chio_sandbox.errors import InputError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import paths
from chio_sandbox.planning import broker_ports, planner
from chio_sandbox.planning.plan import SPECIAL_DIRS, Plan
from chio_sandbox.planning.spec import RunSpec

VARIABLES = "/etc/chio/credentials.sh"


def extended(plan: Plan, spec: RunSpec, view: View) -> Plan:
    """Adds what is new in `spec` to `view`, which is the plan's own or a copy to try it on."""
    planner.refuse_hidden((trace(path).real for path in spec.others_as_typed), plan.hidden)
    view.resources[:] = spec.resources
    shown = planner.placements(spec, view)
    own = [*plan.scratch, *(path for path, entry in view.entries() if entry.kind == "file" and entry.content)]
    for place in sorted(shown.keys() - plan.shown.keys()):
        resource = shown[place]
        is_own = any(path == place or (path not in plan.scratch and paths.is_under(path, place)) for path in own)
        is_own |= paths.is_under_any(place, (HOME, CONTROL_DIR, *SPECIAL_DIRS)) and not place.startswith("/dev/shm/")
        if is_own or not (entry := view.add(place, ViewEntry("folder" if resource.is_dir else "file"))):
            raise InputError(
                f"{place}: the sandbox has its own there already", "name a part of it, or start a run with -r or -w"
            )
        entry.resource = resource
    for link, text in _hops(spec.others_as_typed).items():
        if not paths.is_under_any(link, shown) and not plan.runtime.covers(link):
            view.add(link, ViewEntry("link", os.fsencode(text)))
    return replace(plan, spec=spec, view=view, shown=shown)


def show_credentials(plan: Plan, is_first: bool) -> None:
    """A running program's variables can't be changed. So the system's roots gain the run's, and a file has the rest."""
    from chio_sandbox.planning import credential_view, worker_trust

    assert plan.spec.authority
    root = "".join(
        (plan.spec.authority.certificate, *worker_trust.added_by_host(os.environ, plan.spec.worker_writable))
    )
    variables = worker_trust.variables() | credential_view.variables(plan.spec, broker_ports.PORTS["proxy"])
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    for path, content in {**worker_trust.files(root if is_first else ""), VARIABLES: script.encode()}.items():
        if not paths.is_under_any(path, plan.shown) and (entry := plan.view.add(path, ViewEntry("file"))):
            entry.content = content


def beneath_mounts(plan: Plan, typed: list[str], has_new_roots: bool) -> tuple[dict[str, bool], dict[str, str]]:
    """What the file broker can't show of these paths, as scratch space or the runtime covers it.

    The places to mount, with whether each is a directory, and the symlinks to make.
    """
    covers = {*plan.scratch, *plan.runtime.directories, *plan.runtime.files}
    real = [trace(path).real for path in typed]
    places = {
        place: resource.is_dir
        for place, resource in sorted(plan.shown.items())
        if paths.is_under_any(place, covers) and any(paths.is_under(path, place) for path in real)
    }
    if has_new_roots:
        made_up = (path for path, entry in plan.view.entries() if entry.kind == "file" and entry.content)
        places |= {path: False for path in made_up if paths.is_under_any(path, covers)}
    symlinks = {link: text for link, text in _hops(typed).items() if paths.is_under_any(link, plan.scratch)}
    return places, symlinks | _links_from_home(plan, typed)


def link_from_home(plan: Plan, typed: list[str]) -> None:
    """For a back end that makes the view's new symlinks in scratch space itself."""
    for link, text in _links_from_home(plan, typed).items():
        plan.view.add(link, ViewEntry("link", os.fsencode(text)))


def _links_from_home(plan: Plan, typed: list[str]) -> dict[str, str]:
    in_home = (path for path in typed if path.startswith(f"{plan.host_home}/"))
    outside = (path for path in in_home if not paths.is_under(path, plan.spec.workspace))
    return {paths.rebase(path, plan.host_home, HOME): path for path in outside}


def _hops(typed: tuple[str, ...] | list[str]) -> dict[str, str]:
    return {link: text for path in typed for link, text in trace(path).hops.items()}
