"""The flags that would have permitted a refused call."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from chio_sandbox.brokers.files.access import Host
from chio_sandbox.brokers.files.facts import HostFacts
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.files.view import Resource
from chio_sandbox.config.allowances import flag_for
from chio_sandbox.diagnostics.summary import left_out, logins, missed, spending
from chio_sandbox.diagnostics.summary.advice import Advice
from chio_sandbox.guards import GUARD_NAMES, secrets
from chio_sandbox.guards.git import git_history
from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import budget, checks, fleet, paths
from chio_sandbox.kernel.calls import Action, Files, Guard, Touch
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.kernel.tokens import token_format
from chio_sandbox.planning.plan import SPECIAL_DIRS, Plan
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import workspace
from chio_sandbox.policy.guards.selection import build_guards
from chio_sandbox.policy.program_files import ProgramFiles
from chio_sandbox.policy.resolve import Resolved
from chio_sandbox.policy.resources import obstacle
from chio_sandbox.supervisor.outcome import Outcome
from chio_sandbox.supervisor.tally import RefusedPath
from chio_sandbox.text import quoted, shown

_MAX_SHOWN = 10
_NO_FLAG = "no flag permits it"
# What a program makes up for a temporary file has a number, or a run of random letters.
_MAY_VARY = r"\d|\w{6}"


def lines(resolved: Resolved, plan: Plan, outcome: Outcome) -> Iterator[str]:
    """What the summary adds when the command failed or a call was refused."""
    advice = Advice(plan.host_home, plan.spec.workspace)
    if outcome.status:
        yield from left_out.lines(plan, outcome.status)
        yield from missed.lines(plan, outcome, advice)
        yield from logins.lines(resolved, outcome)
    remedies, refusals = Remedies(resolved, plan, advice), list(outcome.tally.refusals.values())
    # A socket has had its own line, and showing its directory would not bring it in reach.
    sockets = missed.named_sockets(plan, outcome) if outcome.status else []
    on_the_way = set(map(plan.view.outside_name, paths.with_ancestors(sockets)))
    for refusal in refusals[:_MAX_SHOWN]:
        remedy = "" if refusal.path in on_the_way and refusal.term == "scope" else remedies.of(refusal)
        unnamed = "a sub-worker" if refusal.operation == "delegate" else "further calls"
        what = f"{refusal.operation} {shown(refusal.path)}" if refusal.path else unnamed
        times = f" ({refusal.count:,} times)" if refusal.count > 1 else ""
        by = f"{refusal.guard} guard: " if refusal.guard in GUARD_NAMES else ""
        yield "; ".join(filter(None, (f"refused {what}{times}: {by}{shown(refusal.reason)}", remedy)))
    if len(refusals) > _MAX_SHOWN:
        yield f"see the rest with: chioctl receipts --run {outcome.run} --outcome deny"


class Flags(str):
    """A remedy that names the flags which would admit the call."""


def for_host_scope(spec: RunSpec) -> str:
    if spec.token and fleet.is_shared(spec.token["id"]):
        return f"permit on the machine that has that account, with: chioctl account {spec.agent} --add-host MACHINE"
    return f"permit with: chioctl account {spec.agent} --add-host {quoted(spec.workspace)}"


class Remedies:
    def __init__(self, resolved: Resolved, plan: Plan, advice: Advice | None = None) -> None:
        """`advice` is for paths that a worker chose, and not the user."""
        self._resolved = resolved
        self._advice = advice
        self._plan = plan
        self._host: Host | None = None

    def close(self) -> None:
        if self._host:
            self._host.close()

    def of(self, refusal: RefusedPath) -> str:
        """Empty where the reason names its own remedy."""
        if (remedy := self._by_term(refusal)) is not None:
            return remedy
        if refusal.path is None:
            return _NO_FLAG
        if refusal.guard == git_history.NAME:
            return ""  # the guard says it once, for all objects
        holder = self._plan.view.holder_of(refusal.path)
        is_ungranted = refusal.reason == checks.OUTSIDE_THE_GRANT
        if is_ungranted and holder not in self._plan.spec.resources:  # the next run won't know one that was added
            return self._further_path(self._plan.view.host_path_of(refusal.path), refusal.writes)

        # The first check that fails ends a call, but a remedy has to pass the later ones as well.
        objectors = dict.fromkeys([*([] if is_ungranted else [refusal.guard]), *self._objectors(refusal)])
        if rules := [rule for rule in self._plan.spec.rules if rule.name in objectors]:
            origins = shown(" and ".join(dict.fromkeys(rule.origin for rule in rules)))
            is_carried = any(rule.covers(carried) for carried in self._signed.rules for rule in rules)
            return (
                f"{_NO_FLAG}: change the rule in {origins}"
                + is_carried * ", and issue a new grant, as this one carries it"
            )
        if (system := self._plan.spec.system) and objectors.keys() & system.guards:
            return f"{_NO_FLAG}, since {system.file} requires that guard"
        if objectors.keys() - GUARD_NAMES:
            return _NO_FLAG
        if secrets.NAME in objectors and (refusal.guard != secrets.NAME or refusal.reason == secrets.REASON):
            opening = self._opening(self._plan.view.host_path_of(refusal.path), refusal.writes)
            return Flags(" ".join((opening, *(f"--no-guard {name}" for name in objectors if name != secrets.NAME))))
        flags = []
        if is_ungranted and holder:
            if warning := self._warning_in_resource(path := self._stable_name(refusal.path, refusal.writes)):
                return warning
            flags = self._wider_grant(holder, path, refusal.writes)
        flags += [f"--no-guard {name}" for name in objectors]
        # A name outside the grant is refused when it is looked up, before the worker can say what it wants with it.
        hint = " (:read,write to change it too)" if is_ungranted and not refusal.writes else ""
        return Flags(f"permit with {' '.join(flags)}{hint}")

    def _by_term(self, refusal: RefusedPath) -> str | None:
        spec, resource = self._plan.spec, refusal.path or ""
        permit = missed.permit_with(self._plan)
        ceiling = {"calls": "max_calls", "time": "expires"}.get(refusal.term, refusal.term)
        if capped := spending.cap_remedy(spec, ceiling):
            return capped
        if spec.system and ceiling in spec.system.ceilings:
            permit = f"{spec.system.file} has a ceiling; below that, {permit}"
        match refusal.term:
            case "token" | "revocation" if refusal.reason in fleet.REMEDIES:
                return fleet.REMEDIES[refusal.reason]
            case "system":
                return f"{_NO_FLAG}: ask an administrator"
            case "calls":
                return f"{permit} a higher --max-calls"
            case "time" if refusal.reason == checks.NOT_YET_VALID:
                return "set the clock if it is behind, or issue a new grant"
            case "time":
                return f"{permit} a longer --expires"
            case "model":
                return f"permit with a wider allow under [models.{resource.rpartition('/')[2]}] in your settings"
            case "budget":
                return Flags(f"{permit} {'a' if refusal.reason == budget.NO_BUDGET else 'a higher'} --budget")
            case "ledger":
                return "run again once 'chioctl doctor' can reach the ledger"
            case "revocation":
                return "permit with a new grant"
            case "subject":
                return "permit with a grant issued to this agent"
            case "host scope":
                return for_host_scope(spec)
            case "profile" if refusal.operation == "exec":
                return ProgramFiles(self._plan).cure(resource)
            case "profile":
                return "permit by adding it to that profile's tools"
            case "tier":
                return f"permit with --gate {refusal.needs}=ask, or =allow"
            case "approval":
                return "answer with 'chioctl approve' while the call waits"
            case "consent":
                needed = next(
                    (each.resource for each in spec.private if paths.is_under(resource, each.resource)), resource
                )
                return (
                    f"that person can give it with: chioctl consent give {quoted(needed)} --to {spec.agent} --key FILE"
                )
            case "request" | "credential":
                return ""
            case "scope" if refusal.reason == checks.ANOTHER_PLACE:
                return "use it where it holds, which 'chioctl grants' shows, or issue one here"
            case "token":
                return "use a grant that this state directory issued, exactly as it was issued"
            case "scope" if refusal.operation in ("invoke", "connect"):
                resource = refusal.needs or resource
                is_lookup = refusal.operation == "connect" and ":" not in resource
                hint = "for port 80 or 443 (else add :PORT), " if is_lookup else ""
                return "" if resource.endswith((":0", "/-")) else Flags(f"{hint}{permit} {flag_for(resource)}")
            case "scope" if not paths.is_under(resource, OUTSIDE_GIT) and self._signed.covers(
                resource, "write" if refusal.writes else "read"
            ):
                return (
                    f"the fleet grant has it; add it to [grant.resources] in {workspace.FILE_NAME} or --config's file"
                )
            case "scope" if spec.token and self._plan.view.holder_of(resource):
                path = self._stable_name(resource, refusal.writes)
                flag = f"--allow {quoted(f'{path}:{refusal.operation}')}"
                return self._warning_in_resource(path) or Flags(f"{permit} {flag}")
        return None

    @cached_property
    def _signed(self) -> Scope:
        """What a presented grant says."""
        token = self._plan.spec.token
        return Scope(token_format.decode(token).scope if token else token_format.TokenScope())

    def _opening(self, path: str, writes: bool) -> str:
        with suppress(OSError):  # the worker may have removed the directory that we started in
            path = os.path.relpath(path) if paths.is_under(path, os.getcwd()) else path
        flag = f"{'-w' if writes else '-r'} {quoted(f'./{path}' if path[0] in '~-' else path)}"
        return f"{missed.permit_with(self._plan)} {flag}"

    @cached_property
    def _judges(self) -> tuple[list[Guard], Files]:
        view = self._plan.view
        self._host = Host(view)
        # The guard of git's history writes to the state directory.
        guards = [guard for guard in build_guards(self._plan) if guard.name != git_history.NAME]
        return guards, HostFacts(view, self._host, Provenance())

    def _objectors(self, refusal: RefusedPath) -> Iterator[str]:
        assert refusal.path
        touch = Touch(Action.ALTER if refusal.writes else Action.READ, refusal.path)
        with suppress(Exception):  # a guard may raise anything, and only advice depends on it here
            guards, files = self._judges
            yield from (guard.name for guard in guards if guard.objection(touch, files))

    def _wider_grant(self, holder: Resource, path: str, writes: bool) -> list[str]:
        path = next(step for step in (path, *paths.ancestors(path)) if "*" not in step)  # --allow takes no "*"
        wanted = [(path, "read,write" if writes else "read")]
        if holder.name == paths.WORKSPACE and self._resolved.grant_is_from_file:
            kept = [(prefix, ",".join(sorted(operations))) for prefix, operations in self._plan.spec.grant.items()]
            wanted = [entry for entry in kept if paths.is_under(entry[0], paths.WORKSPACE)] + wanted
        flags = [f"--allow {quoted(f'{prefix}:{operations}')}" for prefix, operations in wanted]
        if holder.name in self._resolved.untrusted_resources:  # saying it again shows the user which directory that is
            flags.insert(0, f"--resource {quoted(f'{holder.name}={holder.host}')}")
        return flags

    def _further_path(self, path: str, writes: bool) -> str:
        plan, first = self._plan, ""
        if not os.path.lexists(path):
            directory = paths.split(path)[0]
            if workspace.is_too_wide(directory, plan.host_home):
                if self._may_vary(path, writes):
                    return f"no flag permits new names in {shown(directory)}; have the command write elsewhere"
                first = "create it, then "
            else:
                path = directory
        route = trace(path)
        if missed.is_socket(route.real):
            return missed.socket_remedy(route.real, plan)
        is_barred = paths.is_under_any(route.real, (*SPECIAL_DIRS, *plan.hidden))
        if is_barred or any(map(plan.view.name_of, route.hops)) or (not first and obstacle(route.real)):
            return _NO_FLAG
        if warning := self._warning(path):
            return warning
        flag = f"-w {quoted(path)}" if writes else f"-r {quoted(path)} (-w to change it too)"
        return Flags(f"{first}permit with {flag}")

    def _stable_name(self, name: str, writes: bool) -> str:
        return paths.split(name)[0] if self._may_vary(self._plan.view.host_path_of(name), writes) else name

    def _may_vary(self, path: str, writes: bool) -> bool:
        """Whether the next run may make another name in its place, so that only its directory is a remedy."""
        if not (self._advice and writes) or os.path.lexists(path):
            return False
        last = paths.split(path)[1]
        is_typed = any(re.search(rf"(?<![\w.-]){re.escape(last)}(?![\w.$-])", word) for word in self._plan.spec.command)
        return not is_typed and re.search(_MAY_VARY, last) is not None

    def _warning_in_resource(self, name: str) -> str | None:
        """In the workspace, the secrets guard still stands behind a wider grant."""
        is_guarded = paths.is_under(name, paths.WORKSPACE) and secrets.NAME in self._plan.spec.guards
        return None if is_guarded else self._warning(self._plan.view.host_path_of(name))

    def _warning(self, path: str) -> str | None:
        """What is said in place of a flag that could hand over a secret."""
        if not self._advice or not (doubt := self._advice.doubt_about(path)):
            return None
        if doubt.secret is None:
            return "it is too large to search for credentials, so check it before you grant it"
        if doubt.secret == os.path.realpath(path):
            return "no flag is advised, since it may be private"
        return f"no flag is advised, since {shown(doubt.secret)} may be private; grant only the part that is needed"
