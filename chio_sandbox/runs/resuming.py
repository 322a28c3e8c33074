"""From --resume to the options of the run that goes on. They are then resolved and checked like any others.

Naming any run of a chain gives that run's options, and the fork, conversation and money that the chain's last left.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from chio_sandbox import ids
from chio_sandbox.config import units
from chio_sandbox.config.options import OPTIONS, RunOptions, is_repeatable
from chio_sandbox.config.settings import error_context, from_options
from chio_sandbox.errors import AuthorityError, InputError
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import budget_shares, money, paths
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import workspace
from chio_sandbox.policy.grants import further
from chio_sandbox.policy.resolve import Resolved
from chio_sandbox.policy.sources import require_unchanged
from chio_sandbox.records import history
from chio_sandbox.runs import conversations
from chio_sandbox.store import forks, homes
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.state_dir import StateDir, expanded, home_dir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import resumable
from chio_sandbox.supervisor.resumable import Resumable

_OF_THE_PLACE = ("home", "workspace", "fork", "in_fork")


class Resumption:
    def __init__(self, given: RunOptions, environ: Mapping[str, str], state: StateDir) -> None:
        self._given, self._environ, self._state = given, environ, state
        self._cwd = given.cwd or workspace.current_dir()
        with error_context(given.label("resume")), Store(state) as store:
            self._named, self._last, self._status = _chain(store, self._chosen(store))
            if not given.grant and (revoked := store.registry.revoked(self._last.grants)):
                raise AuthorityError(
                    f"run {self._named.run} can't be resumed, since its grant {revoked} was revoked", self._anew()
                )
            self._check_home()
            # The counter has what sub-workers spent, and what a crashed run still held.
            self._spent = store.ledger().used(budget_shares.counter(self._status.grant_id))
            self._added, self._added_left = _added_money(store, self._last)
            options = replace(self._merged(), **self._place())
            typed = {*given.given(), *self._named.given}
            self.options = replace(options, implied=tuple(name for name in _OF_THE_PLACE if name not in typed))

    def completed(self, resolved: Resolved, in_new_fork: bool) -> Resolved:
        """With what no option can say."""
        spec, given, last = resolved.spec, self._given, self._last
        with error_context(given.label("resume")):
            self._check_settings(resolved)
            spec = replace(spec, resumes=last.run, budget_cents=self._budget(spec))
        if last.conversation:
            spec = conversations.resumed(spec, self._state, last, given.command)
        place = f"fork {spec.fork}" if spec.fork else "a new fork" if in_new_fork else "the project itself"
        has_budget = spec.routes and spec.budget_cents is not None and not spec.token
        funds = f", with {units.show_money(spec.budget_cents or 0)} to spend" if has_budget else ""
        said = () if given.quiet else (f"resuming run {last.run} in {place}{funds}",)
        return replace(resolved, spec=spec, notices=(*said, *resolved.notices))

    def _chosen(self, store: Store) -> RunStatus:
        given, state = self._given, self._state
        typed = from_options(given, self._cwd, home_dir(self._environ))
        writable = WorkerWritable(store.host.past().writable)
        root = workspace.choose(given, typed, self._environ, writable, state)[0]
        if ids.is_last(given.resume or ""):
            fork = given.in_fork if given.from_api else None
            runs = [run for run in store.runs.on_computer(root) if not run.parent and fork in (None, run.fork)]
            if not runs:
                raise InputError(f"nothing has run in {root}", "change to the run's project, or pass --workspace")
            # One whose launch was refused has done nothing to go on with.
            return next((run for run in runs[::-1] if run.allowed or os.path.exists(state.resumable(run.id))), runs[-1])
        run = history.select_stored(store, store.runs.records(), given.resume or "").id
        status = store.runs.status_of(run)
        assert status and status.computer, "every run has a workspace"
        if status.parent:
            raise InputError(f"run {run} was a sub-worker", f"resume its coordinator, {status.parent}")
        # The run may have been given a part of this project as its workspace.
        is_inside = paths.is_under(status.computer, root) and paths.is_under(self._cwd, status.computer)
        if status.computer != root and (given.workspace or not is_inside):
            raise InputError(f"run {run} worked in {status.computer}", "change to that directory, or pass --workspace")
        return status

    def _merged(self) -> RunOptions:
        """As if the new options had been typed after the old."""
        given, last = self._given, self._last.options
        stored = replace(self._named.options, home=self._last.home, budget=last.budget, grant=last.grant)
        changes: dict[str, Any] = {name: self._anchored(name) for name in given.given() if name != "workspace"}
        for name, value in changes.items():
            old = getattr(stored, name)
            if (name in ("runner", "home", "sign_in") and value != old) or (name == "grant" and not old):
                raise InputError(f"a resumed run can't get another {given.label(name)}", self._anew())
            if is_repeatable(name) and not (name == "allow" and given.ignores_granting_files):
                changes[name] = (*(each for each in old if each not in value), *value)
        # The Python API always states a directory, which is the workspace's top unless its caller chose one.
        cwd = given.cwd if given.cwd not in (None, given.workspace) else stored.cwd
        return replace(
            stored,
            **changes,
            workspace=self._workspace(stored, cwd or ""),
            cwd=cwd,
            command=given.command or stored.command,
            from_api=given.from_api,
            document=given.document or stored.document,
            ignores_granting_files=given.ignores_granting_files or stored.ignores_granting_files,
        )

    def _anchored(self, name: str) -> Any:
        """A new option's value. The run starts where the first one did, but new paths start here."""
        value, metavar = getattr(self._given, name), OPTIONS[name].metavar

        def absolute(text: str) -> str:
            label, equals, path = text.partition("=") if "=" in metavar else ("", "", text)
            return path and label + equals + os.path.join(self._cwd, expanded(path, self._environ))

        if metavar.endswith(("PATH", "FILE", "DIR")) or (name == "grant" and os.path.isfile(value)):
            return tuple(map(absolute, value)) if is_repeatable(name) else absolute(value)
        return value

    def _workspace(self, stored: RunOptions, cwd: str) -> str | None:
        """The worker may have added or removed what marks a project's top."""
        with suppress(InputError):
            if stored.workspace is None and workspace.find(cwd, home_dir(self._environ)) == self._status.computer:
                return None
        return stored.workspace if stored.workspace and cwd == stored.cwd else self._status.computer

    def _place(self) -> dict[str, Any]:
        """Once in a fork, a chain never comes back to the project."""
        given, run, fork = self._given, self._status.id, self._status.fork
        if fork and forks.exists(self._state, fork):
            if given.in_fork and forks.find(self._state, given.in_fork).id != fork:
                raise InputError(f"the work of run {run} is in fork {fork}", "resume it there")
            return {"fork": False, "in_fork": fork}
        if not fork or given.fork or given.in_fork:
            return {}
        if os.path.exists(self._state.resumable(run, "unkept")):
            return {"fork": True}
        cure = "resume it on a new fork" if given.from_api else "add --fork to go on in a new one"
        raise InputError(f"run {run} worked in fork {fork}, which has been applied or discarded", cure)

    def _check_home(self) -> None:
        last = self._last
        path = last.home and self._state.kept_home(self._status.computer or "", last.home)
        if path and homes.identity(path) != last.home_identity:
            raise InputError(f"the home {last.home} of run {last.run} has been removed", self._anew())

    def _check_settings(self, resolved: Resolved) -> None:
        spec, named = resolved.spec, self._named
        if spec.workspace != self._status.computer:
            raise InputError(f"the workspace of run {self._named.run} now leads to {spec.workspace}", self._anew())
        config = None if self._given.config else self.options.config
        remedy = f"name it again with {self._given.label('config')}"
        require_unchanged(named.digests, resolved.digests, spec.workspace, named.run, config, remedy)

    def _budget(self, spec: RunSpec) -> int | None:
        """A presented grant keeps its own account."""
        had, stated = self._last.budget_cents or 0, spec.budget_cents
        if spec.token or self._given.budget is not None or not (self._added or (had and stated is not None)):
            return stated
        if (left := (had * money.PER_CENT - self._spent + self._added_left) // money.PER_CENT) <= 0:
            raise InputError(
                f"run {self._last.run} has used up its budget", f"give it a new one with {self._given.label('budget')}"
            )
        ceiling = spec.system.ceilings.get("budget", left) if spec.system else left
        return min(left, (stated or 0) + self._added // money.PER_CENT, int(ceiling))  # the settings may give less now

    def _anew(self) -> str:
        return _anew(self._state, self._status)


def _chain(store: Store, status: RunStatus) -> tuple[Resumable, Resumable, RunStatus]:
    """The run's record, then the record and the status of the last in its chain."""
    state = store.directory
    named = last = resumable.read(state, status.id)
    while last and (later := resumable.read(state, last.run, "next")):
        if (found := store.runs.status_of(later.run)) is None:
            raise InputError(f"run {last.run} went on as {later.run}, which has been removed", _anew(state, status))
        last, status = later, found
    if store.is_live(status.id):
        raise InputError(f"run {status.id} is still running", "wait for it to end, or end it")
    if not (named and last):
        raise InputError(
            f"run {status.id} kept no options, since it never started or an earlier release made it",
            _anew(state, status),
        )
    return named, last, status


def _added_money(store: Store, last: Resumable) -> tuple[int, int]:
    """What `chioctl allow` gave the chain, and what the last run left of its own part. Its budget has the others'."""
    added = left = 0
    for token in (each.token for each in store.registry.grants() if each.revoked_at is None):
        if not token.get("delegation_chain") and (worth := budget_shares.worth([token])):
            run = further.run_of(store, token)
            if run and run.grant_id in last.grants:
                added += worth
                left += worth - store.ledger().used(budget_shares.counter(token["id"])) if run.id == last.run else 0
    return added, left


def _anew(state: StateDir, status: RunStatus) -> str:
    has_fork = status.fork and forks.exists(state, status.fork)
    return "start a new run" + (f", with --in-fork {status.fork} to keep its work" if has_fork else "")
