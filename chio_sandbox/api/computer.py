"""A computer, which is a project's directory, and its forks."""

import json
import os
import pathlib
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from types import EllipsisType
from typing import Any

from msgspec.structs import replace

from chio_sandbox.admin import live, manage_approvals, manage_consent, manage_grants, manage_homes
from chio_sandbox.admin.live import LiveRun
from chio_sandbox.admin.manage_approvals import WaitingCall
from chio_sandbox.admin.manage_consent import GivenConsent
from chio_sandbox.admin.manage_homes import KeptHome
from chio_sandbox.api.arguments import Duration, Path, duration
from chio_sandbox.api.grant import Grant
from chio_sandbox.api.people import Agent, Person, name_of
from chio_sandbox.api.typecheck import CALLER, checked
from chio_sandbox.api.usd import USD
from chio_sandbox.api.workspace import BaseWorkspace
from chio_sandbox.changes.apply import applying
from chio_sandbox.changes.comparison import Change
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.changes.quarantine.choosing import Chosen, of_project
from chio_sandbox.changes.review import Review, reviewing
from chio_sandbox.changes.undo import choosing, undoing
from chio_sandbox.changes.undo.showing import RunChanges
from chio_sandbox.config import bundled
from chio_sandbox.config.options import RunOptions
from chio_sandbox.errors import InputError
from chio_sandbox.policy import workspace
from chio_sandbox.policy.resolve import resolve
from chio_sandbox.store import forks as stored_forks
from chio_sandbox.store.state_dir import StateDir, home_dir

_QUICKSTART = "quickstart"


@checked
class Fork(BaseWorkspace):
    """A private version of a computer's workspace. Runs in it never change the project."""

    def __init__(self, computer: "Computer", fork_id: str) -> None:
        super().__init__(computer._state, computer._workspace, computer._options, fork_id)
        self.computer = computer
        self.id = fork_id

    def changes(self, *paths: Path) -> list[Change]:
        """Here and in `diff` and `apply`, `paths` start at the project's top. None stand for all."""
        return fork_commands.changes(self._state, self.id, paths=paths)

    def diff(self, *paths: Path, ignored: bool = False) -> str:
        """A patch that `git apply` takes. Bytes that aren't UTF-8 are surrogate escapes, which `os.fsencode` undoes.

        Files that git ignores are only named at its top, unless `ignored` is set.
        """
        return fork_commands.diff(self._state, self.id, paths=paths, ignored=ignored).decode(errors="surrogateescape")

    def apply(self, *paths: Path, force: bool = False) -> list[Change]:
        """Make its changes in the project, and remove it if none is left. Or raise ForkConflict, and change nothing."""
        return fork_commands.apply(self._state, self.id, paths=paths, force=force)

    def discard(self) -> None:
        fork_commands.discard(self._state, self.id)

    def __repr__(self) -> str:
        return f"<Fork {self.id} of {self._workspace}>"


@checked
class Quarantine:
    """What a computer's runs have written that the host would run or obey unasked. Its methods are like a fork's."""

    def __init__(self, computer: "Computer") -> None:
        self.computer = computer

    def changes(self, *paths: Path) -> list[Change]:
        return [change for review in self._reviews(paths) for change in review.changes()]

    def diff(self, *paths: Path, ignored: bool = False) -> str:
        pieces = [piece for review in self._reviews(paths, ignored) for piece in review.pieces()]
        return b"".join(pieces).decode(errors="surrogateescape")

    def apply(self, *paths: Path, force: bool = False) -> list[Change]:
        made = (applying.apply(source, paths=chosen, force=force) for source, chosen in self._sources(paths))
        return [change for changes in made for change in changes]

    def discard(self) -> list[str]:
        """Returns a line for each ref that it drops, with the commit by which git can still find the work."""
        dropped = []
        for source, _ in self._sources(()):
            dropped += fork_commands.orphaned_by_discarding(source)
            source.discard()
        return dropped

    def _sources(self, paths: Iterable[Path]) -> Chosen:
        return of_project(self.computer._state, self.computer._workspace, paths, self.computer._workspace)

    def _reviews(self, paths: Iterable[Path], ignored: bool = False) -> Iterator[Review]:
        for source, chosen in self._sources(paths):
            with reviewing(source, chosen, ignored=ignored) as review:
                yield review


@checked
class Computer(BaseWorkspace):
    """Get one with `Computer.open`."""

    @classmethod
    def open(
        cls, folder: Path = ".", *, config: Path | Mapping[str, Any] | None = None, state: Path | None = None
    ) -> "Computer":
        """`folder` may be "quickstart", for a private copy of the bundled project.

        With ".", it is the project that the current directory lies in, as chio-run finds it.

        `config` is a settings file, or a dict shaped like one. `state` stands in for $CHIO_HOME.
        """
        state_directory = manage_grants.own_state() if state is None else StateDir(os.fspath(state))
        options = RunOptions(from_api=True)
        if isinstance(config, Mapping):
            options = replace(options, document=(json.loads(json.dumps(config, default=_as_setting)), os.getcwd()))
        elif config is not None:
            options = replace(options, config=os.path.abspath(os.path.expanduser(config)))
        if pathlib.Path(folder) == pathlib.Path():
            root = resolve(options, os.environ, state_directory, "issue").spec.workspace
            for notice in workspace.skipped(os.getcwd(), root, home_dir(os.environ), state_directory):
                warnings.warn(notice, stacklevel=CALLER)
            return cls(state_directory, root, options, None)
        path = _copy_of_quickstart() if folder == _QUICKSTART else os.path.abspath(os.path.expanduser(folder))
        if not os.path.isdir(path):
            raise InputError(f"{path}: no such directory", f'give a project\'s directory, or "{_QUICKSTART}"')
        spec = resolve(replace(options, workspace=path, cwd=path), os.environ, state_directory, "issue").spec
        top = workspace.find(spec.workspace, home_dir(os.environ), state_directory)
        above = f"{top}/{workspace.FILE_NAME}"
        if top != spec.workspace and os.path.lexists(above) and os.path.realpath(options.config or "/") != above:
            warnings.warn(f"the rules of {above} don't apply to {path}; open {top} to keep them", stacklevel=CALLER)
        return cls(state_directory, spec.workspace, options, None)

    @property
    def path(self) -> pathlib.Path:
        return pathlib.Path(self._workspace)

    @property
    def name(self) -> str:
        return self.path.name

    def agent(
        self,
        name: str,
        *,
        role: str | EllipsisType = ...,
        hosts: "Computer | Path | Iterable[Computer | Path] | EllipsisType | None" = ...,
        profile: str | EllipsisType | None = ...,
        by: Agent | str | None = None,
    ) -> Agent:
        """The agent of that name, which is made if it is new. What is given is changed, for every computer."""
        if isinstance(hosts, Computer | str | os.PathLike):
            hosts = [hosts]
        directories = hosts if hosts is None or hosts is ... else [_dir_of(host) for host in hosts]
        given = {"role": role, "hosts": directories, "profile": profile}
        changes = {member: value for member, value in given.items() if value is not ...}
        return Agent(name, manage_grants.account(self._state, name, changes, name_of(by))[0], self._state)

    @property
    def quarantine(self) -> Quarantine:
        return Quarantine(self)

    def fork(self) -> Fork:
        return Fork(self, stored_forks.create(self._state, self._workspace).id)

    def forks(self) -> list[Fork]:
        return [Fork(self, fork.id) for fork in stored_forks.listing(self._state) if fork.workspace == self._workspace]

    def homes(self) -> list[KeptHome]:
        return manage_homes.listing(self._state, self._workspace)

    def remove_home(self, name: str) -> None:
        """With its agent's conversations. Raises InputError while a run uses it."""
        manage_homes.remove(self._state, self._workspace, name)

    def diff(self, *paths: Path, run: str = "last", ignored: bool = False) -> str:
        """What a plain run changed, as `Fork.diff` gives it. "last" is the latest that changed something there."""
        record, chosen = choosing.resolve(self._state, self._workspace, run, paths, self._workspace)
        with reviewing(source := RunChanges(self._state, record), chosen, ignored=ignored) as review:
            patch = b"".join(review.pieces())
        for caveat in source.caveats:
            warnings.warn(caveat, stacklevel=CALLER)
        return patch.decode(errors="surrogateescape")

    def undo(self, *paths: Path, run: str = "last", force: bool = False) -> undoing.Undone:
        """Put files back as a plain run found them. Or raise ForkConflict, and change nothing."""
        record, chosen = choosing.resolve(self._state, self._workspace, run, paths, self._workspace)
        return undoing.undo(self._state, record, say=warnings.warn, paths=chosen, force=force)

    def load_grant(self, file_or_id: Path) -> Grant:
        return Grant(self._state, manage_grants.token_of(self._state, os.fspath(file_or_id))["id"])

    def grants(self) -> list[Grant]:
        """Those that still hold on this computer and its forks, with the fleet grants."""
        listed = manage_grants.listing(self._state)
        return [
            Grant(self._state, facts["id"])
            for facts in listed
            if facts["fleet"] or facts["computer"] == self._workspace
        ]

    def ps(self) -> list[LiveRun]:
        return [run for run in live.runs(self._state) if run.computer == self._workspace]

    def waiting(self) -> list[WaitingCall]:
        """The calls that a gate or `ask` has parked."""
        return [call for call in manage_approvals.waiting(self._state) if call.computer == self._workspace]

    def approve(self, call: WaitingCall | str, *, by: Agent | str | None = None, for_run: bool = False) -> None:
        """With `for_run`, a path or host that `ask` asks about is granted for the rest of the run, and not once."""
        manage_approvals.answer(self._state, call if isinstance(call, str) else call.id, True, name_of(by), for_run)

    def deny(self, call: WaitingCall | str, *, by: Agent | str | None = None) -> None:
        manage_approvals.answer(self._state, call if isinstance(call, str) else call.id, False, name_of(by))

    def consent(
        self,
        resource: str,
        *,
        by: Person | Agent,
        to: Agent | str,
        expires_in: Duration = manage_consent.DEFAULT_LIFETIME,
    ) -> GivenConsent:
        """Raises ConsentError unless the settings name `by` as the person whose privacy is at stake."""
        signer = by._signer if isinstance(by, Person) else manage_consent.agent_key(self._state, by.name)
        return manage_consent.give(
            self._state, self._options, resource, name_of(to) or "", signer, duration(expires_in)
        )

    def withdraw(self, consent: GivenConsent | str) -> None:
        """Also ends the live consents that repeat it."""
        manage_consent.withdraw(self._state, consent if isinstance(consent, str) else consent.id)

    def consents(self) -> list[GivenConsent]:
        return [each for each in manage_consent.listing(self._state) if each.computer == self._workspace]

    def __repr__(self) -> str:
        return f"<Computer {self._workspace}>"


def _as_setting(value: object) -> str:
    if not isinstance(value, os.PathLike | Decimal | USD):
        raise InputError(f"config: no setting takes the {type(value).__name__} {value!r}", "give what TOML could hold")
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _dir_of(host: Computer | Path) -> str:
    return host._workspace if isinstance(host, Computer) else os.fspath(host)


def _copy_of_quickstart() -> str:
    """It stays in the temporary directory, since its forks and receipts may outlive this program."""
    top, source = tempfile.mkdtemp(prefix="chio-"), f"{bundled.directory('fixtures')}/{_QUICKSTART}"
    caches = shutil.ignore_patterns("__pycache__", ".pytest_cache")
    for part, name in (("project", _QUICKSTART), ("secrets", "secrets")):
        shutil.copytree(f"{source}/{part}", f"{top}/{name}", ignore=caches, copy_function=shutil.copyfile)
    return f"{top}/{_QUICKSTART}"
