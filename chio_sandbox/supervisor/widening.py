"""Adding a further grant to the run, at the request of `chioctl allow`. It runs between two of the worker's calls."""

import os
import pickle
import select
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct
from msgspec.structs import replace

from chio_sandbox.brokers.credentials.credential import Unlocked
from chio_sandbox.brokers.files.access import Host
from chio_sandbox.brokers.files.host import Pinned, inode_of
from chio_sandbox.brokers.files.view import Resource
from chio_sandbox.brokers.net.news import News
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import from_options
from chio_sandbox.confine.backend import FileServer
from chio_sandbox.confine.launch import TRAITS
from chio_sandbox.errors import AuthorityError, ChioError, InputError
from chio_sandbox.guards import secrets
from chio_sandbox.guards.rules import PathRule
from chio_sandbox.kernel import further as further_grants
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Guard, Touch
from chio_sandbox.kernel.checks import AdmissionPolicy
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.kernel.tokens import rights
from chio_sandbox.kernel.tokens.lineage import Verified
from chio_sandbox.kernel.tokens.token_format import TokenScope
from chio_sandbox.linux import files
from chio_sandbox.planning import broker_ports, late_paths
from chio_sandbox.planning.caches.lock_notes import LockNotes
from chio_sandbox.planning.plan import Plan
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import relied_on, system_settings
from chio_sandbox.policy.grants import further, stored_grants
from chio_sandbox.policy.guards import quarantine_policy, selection
from chio_sandbox.policy.program_files import ProgramFiles
from chio_sandbox.policy.resources import writable_host_paths
from chio_sandbox.supervisor import confinement, live_protocol
from chio_sandbox.supervisor.gateways import Gateways
from chio_sandbox.supervisor.live_protocol import AllowRequest, Failure, Granted, Needs, Reply
from chio_sandbox.supervisor.quarantines import Quarantining
from chio_sandbox.supervisor.session import Authority
from chio_sandbox.text import quoted

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.undo import UndoRecorder

_SECONDS_TO_ASK = 2  # the worker's calls wait meanwhile
_MAX_GRANTS = 1000


class Questions(Protocol):
    """What --ask has put to the user."""

    def options_for(self, question: str) -> RunOptions: ...

    def note_granted(self, question: str) -> None: ...

    def tick(self) -> None: ...


class Parts(Struct, frozen=True):
    """What a new path must reach."""

    host: Host
    files: FileServer
    gateways: Gateways
    quarantining: Quarantining
    keeper: "UndoRecorder | None"
    concluding: list[Guard]  # those that have the last word when the run ends
    is_writing_fixed: Callable[[], bool]
    init: int  # a pidfd
    forward: Callable[[list[int], bool], list[int]]


class Widening:
    def __init__(self, authority: Authority, parts: Parts) -> None:
        self.authority, self._parts = authority, parts
        self.plan = plan = authority.plan  # it gains resources, and keeps the grant of the launch
        self.questions: Questions | None = None
        authority.plan = replace(plan, view=deepcopy(plan.view))  # sub-workers get nothing of a further grant
        self._lock_notes = [guard for guard in parts.concluding if isinstance(guard, LockNotes)]
        self._has_opened_secret = False
        self._secrets: set[str] = set()  # those that the guard refused until a further grant opened them
        self._has_hosts = False
        self._forwarded = set(broker_ports.forwarded(broker_ports.reachable(plan.spec)))
        self._count = 0
        self._cents = plan.spec.budget_cents or 0  # with all that was added
        authority.kernel.judge.policy_without = self._after_revocation

    def answer(self, connection: socket.socket) -> None:
        with suppress(OSError), connection:
            connection.settimeout(_SECONDS_TO_ASK)
            request, fds = live_protocol.receive(connection, AllowRequest)
            try:
                waiting = select.poll()
                waiting.register(connection, select.POLLHUP)
                if not waiting.poll(0):  # whoever has given up doesn't want the grant any more
                    live_protocol.send(connection, self._reply(request, fds), [self._parts.init])
            finally:
                for fd in fds:
                    os.close(fd)

    def tried(
        self, options: RunOptions, home: str, credentials: Mapping[str, Unlocked]
    ) -> tuple[further.Addition, Plan, list[str]]:
        """What would be added, the plan with it, and the paths as typed. It changes nothing, and raises ChioError."""
        typed = from_options(options, options.cwd or "/", home)
        own = self.authority.plan.spec
        new = dict(credentials)
        for name in new.keys() & own.credentials.keys():  # only its key is renewed
            if new[name].settings != own.credentials[name].settings:
                raise InputError(f"the credential {name} has changed since the run's start", "start a new run")
            new[name] = replace(own.credentials[name], key=new[name].key)
        addition = further.decide(self.authority.store, self.plan.spec, typed, new)
        if system := own.system:
            cents = self._cents + (addition.cents or 0)
            defined = [name for name, each in new.items() if each.settings.stated]
            system_settings.require_addable(system, options, addition.rights, cents, defined)
        plan = late_paths.extended(self.plan, addition.spec, deepcopy(self.plan.view))
        relied_on.require_unwritable(self._relied_on(plan.spec), writable_host_paths(plan.view, addition.rights))
        if not TRAITS[own.backend].has_mounts and self._closed(_written(plan, addition)):
            cause = f"on the {own.backend} back end, a live run can't be given a new path to write"
            raise InputError(cause, "start one with -w, or with --backend namespaces")
        return addition, plan, [path.path for path, _ in typed.host_paths]

    def _closed(self, written: dict[Resource, str]) -> list[str]:
        """The directories that our Landlock domain lets us write only through a new mount."""
        return sorted({top for top in written.values() if not confinement.can_write(self.authority.plan, top)})

    def _relied_on(self, now: RunSpec) -> Iterator[relied_on.Reliance]:
        launched = self.authority.plan
        yield from relied_on.of_run(replace(launched.spec, credentials=now.credentials), os.environ)
        entries = {entry for listed in self.authority.kernel.judge.program_lists.values() for entry in listed}
        for file in ProgramFiles(launched, entries).entries_for if entries else ():
            yield file, "its profile's list of programs"

    def _reply(self, request: AllowRequest, fds: list[int]) -> Reply:
        try:
            with self.authority.kernel.lock:
                return self._add(request, fds)
        except ChioError as error:
            return Failure(type(error).__name__, error.cause, error.remedy)
        except OSError as error:
            return Failure("InputError", f"{error.filename or 'a path'}: {error.strerror}", "check it, and try again")

    def _add(self, request: AllowRequest, fds: list[int]) -> Reply:
        authority, options = self.authority, request.options
        store, kernel, judge = authority.store, authority.kernel, authority.kernel.judge
        if ended := kernel.why_ended():
            raise AuthorityError(ended, "start a new run")
        if self._count >= _MAX_GRANTS:
            raise AuthorityError(f"a run takes {_MAX_GRANTS:,} further grants", "start a new one, with a wider grant")
        if request.question and self.questions:
            options = self.questions.options_for(request.question)
        addition, plan, typed = self.tried(options, request.home, request.credentials)
        if request.question:  # only a person who names a secret frees it
            addition = replace(addition, openings=())
        written = _written(plan, addition)
        closed = self._closed(written)
        if self._parts.is_writing_fixed() and written.keys() - set(authority.plan.spec.resources):
            raise InputError("without overlayfs, a live run can't be given a new path to write", "start one with -w")
        ports = broker_ports.forwarded(broker_ports.reachable(replace(plan.spec, grant=addition.rights)))
        needs = Needs(closed, self._parts.forward(ports := sorted(set(ports) - self._forwarded), False))
        if needs != (request.met or Needs([], [])):
            return needs
        mounts = {top: (fds[2 * number], fds[2 * number + 1]) for number, top in enumerate(closed)}

        token = further.issue(store, addition, judge.token, authority.run, int(authority.clock.now()), request.once)
        store.registry.suppose(token)
        grant = stored_grants.verified(store, token)[-1]
        self._has_opened_secret |= bool(addition.openings)
        for each in addition.openings:
            refusal = judge.touches.guard_refusal(Touch(Action.EDIT, each.path))
            if refusal and refusal.guard == secrets.NAME:
                self._secrets.add(each.path)
        policy = self._policy(plan, [*judge.further, grant]) if typed else judge.policy
        if typed:
            self._open(plan, addition, written, mounts)
            self.plan = late_paths.extended(self.plan, plan.spec, self.plan.view)
            self._parts.files.follow_view()
        if request.credentials:
            self._show_credentials(plan.spec)
            policy = replace(policy, credentials=plan.spec.credential_rules)
        if needs.ports or request.credentials:
            self._tell([*judge.further, grant], fds[2 * len(closed) :])
            self._forwarded.update(needs.ports)
        self._has_hosts |= bool(options.net or request.credentials)
        store.registry.register(token)
        self._count += 1
        self._cents += addition.cents or 0
        asked = {"question": request.question} if request.question else {}
        kernel.extend(token, policy, authority.of_further_grant(plan.spec, request.by, typed) | asked)
        self._parts.forward(ports, True)
        authority.tally.note_added(_as_flags(options, typed), addition.cents, request.once)
        if self.questions:
            if request.question:
                self.questions.note_granted(request.question)
            self.questions.tick()
        if not TRAITS[plan.spec.backend].has_mounts:
            late_paths.link_from_home(self.plan, typed)
            self._parts.files.follow_view()
            return Granted(token["id"], {}, {}, seconds_cached=0)
        is_cached = any(paths.is_under_any(os.path.realpath(path), ("/etc", "/run")) for path in typed)
        return Granted(
            token["id"],
            *late_paths.beneath_mounts(self.plan, typed, bool(request.credentials)),
            seconds_cached=float(is_cached or bool(request.credentials)),
        )

    def _after_revocation(self, left: list[Verified]) -> AdmissionPolicy:
        if self._has_hosts:
            self._tell(left)
        return self._policy(self.plan, left)

    def _tell(self, grants: list[Verified], listeners: Sequence[int] = ()) -> None:
        """Give the network broker what it needs under these further grants, and have it drop the rest."""
        spec = self.plan.spec
        named = rights.names_under(further.with_grants(spec, grants).grant, "/credentials")
        tokens = [self.authority.kernel.judge.token, *(each.token for each in grants)]
        hosts = tuple(grant for token in tokens for grant in token.scope.grants if grant.server_id == "net")
        keys = {name: each.for_broker() for name, each in spec.credentials.items() if name in named}
        self._parts.gateways.tell(pickle.dumps(News(keys, spec.authority, Scope(TokenScope(hosts)))), listeners)

    def _show_credentials(self, spec: RunSpec) -> None:
        from chio_sandbox.brokers.credentials.certificates import new_authority

        self.plan = replace(self.plan, spec=replace(spec, authority=spec.authority or new_authority()))
        late_paths.show_credentials(self.plan, is_first=not spec.authority)
        self._parts.files.follow_view()

    def _policy(self, plan: Plan, grants: Sequence[Verified]) -> AdmissionPolicy:
        """With the guards that a launch would have had. A grant for one call doesn't lift the one on git's history."""
        lasting = [grant for grant in grants if not further_grants.is_for_one_call(grant)]
        plan = replace(plan, spec=further.with_grants(plan.spec, lasting))
        guards, concluding = selection.build_guards(plan, self.authority.marks), self._parts.concluding
        concluding += guards
        if self._has_opened_secret:  # the worker may have copied it, so nothing that it wrote counts as its own later
            concluding[:] = [guard for guard in concluding if guard.name != secrets.NAME]
        for access in ("read", "write"):  # or a secret that the worker has opened to write would pass as its own
            if shut := self._secrets - {each.path for each in plan.spec.openings if access in each.operations}:
                guards.append(PathRule(secrets.NAME, secrets.REASON, (access,), literals=shut))
        policy = self.authority.kernel.judge.policy
        return replace(policy, guards=[*guards, *self._lock_notes], private=plan.spec.private, rules=plan.spec.rules)

    def _open(
        self, plan: Plan, addition: further.Addition, written: dict[Resource, str], mounts: dict[str, tuple[int, int]]
    ) -> None:
        """Give the file broker, the quarantine and undo their hold on the paths. None of that admits a call."""
        parts, spec = self._parts, plan.spec
        granted = replace(plan, spec=replace(spec, grant=further.union(spec.grant, addition.rights)))
        held = quarantine_policy.choose(granted)
        for resource in spec.resources:
            parts.host.open(resource)
        for resource, top in written.items():
            if top in mounts:
                self._write_through(spec.resources, resource, top, *mounts[top])
        self.authority.store.host.note_places(spec.workspace, writable_host_paths(plan.view, addition.rights))
        if parts.keeper:
            parts.keeper.add_roots([each.directory for each in spec.resources])
        parts.quarantining.follow(granted, held, parts.host)

    def _write_through(
        self, resources: Sequence[Resource], resource: Resource, top: str, mount: int, namespace: int
    ) -> None:
        """The quarantine has the same descriptor numbers as the broker, so those are what is replaced."""
        with Pinned(files.pin_exact(top)) as found:
            if inode_of(found.status) != inode_of(os.fstat(mount)):
                raise InputError(f"{top} was replaced just now", "try again")
        os.dup(namespace)  # kept until we exit, since the mount is part of it
        for each in (each for each in resources if each == resource or each.directory == top):
            with Pinned(files.pin_beneath(mount, f".{each.directory[len(top) :]}")) as anchor:
                os.dup2(anchor.fd, self._parts.host.anchor_of(each), inheritable=False)


def _as_flags(options: RunOptions, typed: list[str]) -> list[str]:
    flags = [*["-r"] * len(options.read), *["-w"] * len(options.write), *["--net"] * len(options.net)]
    flags += ["--credential"] * len(options.credential)
    return [
        f"{flag} {quoted(value)}"
        for flag, value in zip(flags, (*typed, *options.net, *options.credential), strict=True)
    ]


def _written(plan: Plan, addition: further.Addition) -> dict[Resource, str]:
    """Each resource that the addition lets the worker change, with the directory in which the broker must write."""
    prefixes = [prefix for prefix, operations in addition.rights.items() if "write" in operations]
    holders = [each for each in plan.spec.resources if each.is_dir]
    return {
        resource: min(
            (resource.directory, *(each.host for each in holders if paths.is_under(resource.host, each.host))), key=len
        )
        for resource in plan.spec.resources
        if any(paths.overlap(prefix, resource.name) for prefix in prefixes)
        and not paths.is_under(resource.host, plan.spec.workspace)
    }
