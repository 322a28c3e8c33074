"""The settings file that `learn` writes. It keeps every restriction of the run, and grants nothing that it lacked."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import asdict

from chio_sandbox.config import allowances, units
from chio_sandbox.confine.launch import SESSION, Limits
from chio_sandbox.errors import InputError
from chio_sandbox.guards import GUARD_NAMES
from chio_sandbox.kernel import checks, money, paths
from chio_sandbox.kernel.tokens import issuing
from chio_sandbox.kernel.tokens.grant_rules import conditions_in
from chio_sandbox.planning.spec import DEFAULT_LIFETIME
from chio_sandbox.records.learn.carried import Carried
from chio_sandbox.records.learn.exceptions import Exceptions
from chio_sandbox.records.learn.narrowing import NarrowedGrant
from chio_sandbox.records.learn.toml_text import assignment, comment, is_spellable, key, suggestion
from chio_sandbox.records.learn.usage import ObservedUse, RefusedCall
from chio_sandbox.records.verified_runs import PastRun
from chio_sandbox.store.state_dir import home_dir
from chio_sandbox.text import plural, quoted

_MAX_SUGGESTIONS = 30


class Document:
    def __init__(self, run: PastRun, usage: ObservedUse) -> None:
        self.warnings: list[str] = []
        self._run, self._usage, self._policy = run, usage, run.launch["policy"]
        self._home = home_dir(os.environ)
        self._grant = run.grant
        self._narrowing = NarrowedGrant(run, usage)
        self._carried = Carried(run, self._home)
        self._files = self._file_entries()
        self._brokered = self._brokered_entries()
        self._refusals = list(usage.refusals)[:_MAX_SUGGESTIONS]

    def text(self) -> str:
        sections = [
            _section("resources", self._resources()),
            _section("grant", self._bounds()),
            _section("grant.resources", self._granted()),
            _section("run", self._running()),
            _section("limits", self._limits()),
            *self._rules(),
            *self._policy_tables(),
            *self._carried_tables(),
            list(self._other_refusals()),
        ]
        return "\n\n".join("\n".join(lines) for lines in (list(self._head()), *sections) if lines) + "\n"

    def _head(self) -> Iterator[str]:
        run, ending = self._run, self._usage.ending
        if ending is None:
            self.warnings.append("the run was interrupted, so a whole one may need more")
        elif ending != (0, "exit"):
            self.warnings.append(f"the run ended with status {ending[0]}, so one that gets further may need more")
        self.warnings += [f"{path} can't be read now, so add what it defined" for path in self._carried.lost]
        again = "chio-run --config FILE"
        if run.launch["place"].get("fork"):
            again += " --fork"
            self.warnings.append("the run was in a fork, which settings can't ask for, so pass --fork again")
        if tuple(run.command) == SESSION:
            again += " -- COMMAND"
        elif not run.command:
            again += " -- COMMAND"
            self.warnings.append("the state directory has lost the run's command line, so give that again")
        elif not is_spellable("".join(run.command)):
            again += f" -- {run.command_line}"
        if (cwd := paths.from_wire(run.launch["cwd"])) != run.view.resources[0].host:
            again = f"cd {quoted(os.path.relpath(cwd, run.view.resources[0].host))} && {again}"
        yield from comment(f"What run {run.id} used, as chioctl learnt it. Read it before you rely on it.")
        yield from comment(f"Run it again from the top of the project: {again}")
        for warning in self.warnings:
            yield from comment(f"Note: {warning}.")

    def _file_entries(self) -> dict[str, list[str]]:
        needed = self._narrowing.needed
        entries = {
            prefix: [op for op in allowances.FILE_OPERATIONS if paths.is_under_any(prefix, needed[op])]
            for prefix in sorted(needed["read"] | needed["write"])
        }
        for prefix in [prefix for prefix in entries if not is_spellable(prefix)]:
            self.warnings.append(f"TOML can't spell {quoted(prefix)}, so grant it with an option")
            del entries[prefix]
        return entries

    def _brokered_entries(self) -> dict[str, list[str]]:
        wanted = {name: [operation] for name, operation in self._usage.brokered.items()}
        wanted |= {name: sorted(ops) for name, ops in self._usage.handed_on.items() if allowances.is_brokered(name)}
        # A server may give a tool a name that no grant can spell.
        entries = {name if _is_grantable(name) else "/".join(name.split("/")[:3]): ops for name, ops in wanted.items()}
        return {name: entries[name] for name in sorted(entries) if paths.split(name)[0] not in entries}

    def _resources(self) -> Iterator[str]:
        for resource in self._run.view.resources[1:]:
            is_named = resource.name not in (resource.host, f"/host{resource.host}")
            if is_named and is_spellable(resource.name + resource.host):
                yield assignment(resource.name, self._from_home(resource.host))

    def _bounds(self) -> Iterator[str]:
        usage, token = self._usage, self._grant.token
        budget = self._run.budget_cents
        if budget is not None and any(name.startswith("/models/") for name in self._brokered):
            spent, held = money.as_text(usage.spent), money.as_text(usage.largest_hold)
            note = f"it spent {spent}; the budget stays, since sub-workers' budgets are parts of it"
            if not usage.has_subworkers:
                budget = min(budget, -(-(2 * usage.spent + usage.largest_hold) // money.PER_CENT))
                note = f"it spent {spent}, and a call held up to {held} before it was sent"
            yield assignment("budget", money.as_text(budget * money.PER_CENT), note)
        if (lifetime := token.expires_at - token.issued_at) != DEFAULT_LIFETIME:
            yield assignment("expires", units.show_duration(lifetime))
        if (calls := issuing.max_calls_of(self._grant)) is not None:
            yield assignment("max_calls", calls)
        if usage.has_subworkers:
            yield assignment("delegable", True, "it started sub-workers")
        if any(permit.needs_proof for permit in self._grant.scope.permits):
            yield assignment("require_proof", True)

    def _granted(self) -> Iterator[str]:
        narrowing = self._narrowing
        entries = {name: ops for name, ops in self._files.items() if not narrowing.is_by_path(name)}
        if not any(paths.is_under(name, paths.WORKSPACE) for name in entries):
            yield assignment(paths.WORKSPACE, [], "it used nothing here")
        for name, operations in (entries | self._brokered).items():
            yield assignment(name, operations, narrowing.reasons.get(name))
        if narrowing.skips_bytecode:
            yield from comment("Python's writes to __pycache__ are left out: it does as well without them.")
        wanted: dict[str, set[str]] = {}
        for refusal in filter(self._is_for_the_grant, self._refusals):
            wanted.setdefault(refusal.resource, set()).update({"write": ("read", "write")}.get(refusal.operation, ()))
            wanted[refusal.resource].add(refusal.operation)
        if wanted:
            yield "# Refused. Grant one only if the run should have had it:"
            yield from (suggestion(name, sorted(operations)) for name, operations in wanted.items())

    def _running(self) -> Iterator[str]:
        run, asked = self._run, self._run.launch["asked"]
        if tuple(run.command) not in ((), SESSION) and is_spellable("".join(run.command)):
            yield assignment("command", run.command)
        if (agent := run.agent.partition("+")[0]) != "default":  # only a coordinator can start a sub-worker's agent
            yield assignment("agent", agent)
        if home := run.launch.get("home"):
            yield assignment("home", home)
        yield from (assignment(*entry) for entry in self._carried.wiring.items())
        if profiles := self._policy.get("profile"):
            yield assignment("profile", profiles[-1])
            self.warnings += [f"the profile {name} applied too, so add --profile {name}" for name in profiles[:-1]]
        if names := asked["variables"]:
            if typed := [name for name in names if name not in self._carried.variables]:
                self.warnings.append(f"receipts hold no values, so export {', '.join(typed)}, or write NAME=VALUE")
            yield assignment("env", [self._carried.variables.get(name, name) for name in names])
        for operation in allowances.FILE_OPERATIONS:
            by_path = [name for name, ops in self._files.items() if ops[-1] == operation]
            named = [name for name in by_path if self._narrowing.is_by_path(name)]
            named += [each.path for each in run.scope.openings if max(each.operations) == operation]
            if listed := list(filter(is_spellable, map(self._as_typed, named))):
                yield assignment(operation, listed)
        if runtime := list(filter(is_spellable, map(paths.from_wire, asked["runtime"]))):
            yield assignment("runtime", list(map(self._from_home, runtime)), "its use has no receipts")
        if published := self._policy.get("published"):
            yield assignment("publish", [f"{outer}:{inner}" for outer, inner in published])
        if off := [name for name in GUARD_NAMES if name not in self._policy["guards"]]:
            yield assignment("no_guards", off, "as in the run; try without")
        for operation in allowances.FILE_OPERATIONS:
            outside = [each for each in self._refusals if self._is_for_a_path(each) and each.operation == operation]
            if outside:
                yield f"# Refused. Add one to {operation} only if the run should have had it:"
                yield suggestion(operation, [self._as_typed(each.resource) for each in outside])

    def _limits(self) -> Iterator[str]:
        stated = self._run.launch["limits"]
        for name, usual in asdict(Limits()).items():
            if stated.get(name, usual) != usual:
                is_size = name in ("memory", "scratch", "log", "reserve")
                is_round = is_size and stated[name] % (1 << 20) == 0
                yield assignment(name, f"{stated[name] >> 20}M" if is_round else stated[name])
        if "timeout_ms" in stated:
            yield assignment("timeout", units.show_duration(stated["timeout_ms"] / 1000))

    def _rules(self) -> Iterator[list[str]]:
        stated: set[tuple[str, str]] = set()
        for rule in self._policy["rules"]:
            named = list(filter(is_spellable, map(paths.from_wire, rule["paths"])))
            covered = {(operation, path) for operation in rule["deny"] for path in named}
            is_users_own = paths.from_wire(rule["origin"]) in self._carried.user_files
            conditions = [assignment(k, dict(conditions_in(rule, k))) for k in ("when", "unless") if k in rule]
            if not is_users_own and not covered <= stated:
                yield [*_rule(paths.from_wire(rule["name"]), rule["deny"], named), *conditions]
            stated |= set() if conditions else covered
        found = Exceptions(self._narrowing)
        more = "" if found.is_complete else " There are more than can be listed here."
        for name, denied, listed, about in (
            ("unused", ["read", "write"], found.unused, "never opened these. Their names still show."),
            ("unchanged", ["write"], found.unchanged, "never changed these."),
        ):
            if new := [path for path in listed if (denied[0], path) not in stated]:
                yield [*comment(f"In the directories granted above, the run {about}{more}"), *_rule(name, denied, new)]

    def _policy_tables(self) -> Iterator[list[str]]:
        policy = self._policy
        yield _section("gate", (assignment(*entry) for entry in policy.get("gate", {}).items()))
        for name, tools in policy.get("profiles", {}).items():
            listed = policy.get("programs", {}).get(name)
            programs = [] if listed is None else [assignment("programs", list(map(paths.from_wire, listed)))]
            yield _section(f"profiles.{key(name)}", [assignment("tools", tools), *programs])
        private = {paths.from_wire(each["resource"]): each for each in policy.get("private", ())}
        people = {each["person"]: each["key"] for each in private.values()}
        yield _section("people", (assignment(*entry) for entry in people.items()))
        yield _section("private", (assignment(name, each["person"]) for name, each in private.items()))

    def _carried_tables(self) -> Iterator[list[str]]:
        tables = self._carried.tables
        names = [*self._brokered, *(each.resource for each in self._refusals)]
        if "/models/default" in names:  # it may stand for a built-in route
            names += ["/models/openai", "/models/anthropic", "/models/gemini"]
        sections = [
            _section(f"{kind}.{key(name)}", (assignment(*entry) for entry in table.items()))
            for kind in ("models", "tools", "credentials")
            for name, table in tables[kind].items()
            if any(paths.is_under(used, f"/{kind}/{name}") for used in names)
        ]
        sections += [_section("labels", (assignment(*entry) for entry in tables["labels"].items()))]
        sections += [
            _section(f"run.{k}", (assignment(*entry) for entry in tables[k].items()))
            for k in ("seed", "files", "resume")
        ]
        if any(sections):
            yield list(comment(f"Copied from the present content of {' and '.join(self._carried.files)}:"))
        yield from sections

    def _other_refusals(self) -> Iterator[str]:
        others = [each for each in self._refusals if not (self._is_for_the_grant(each) or self._is_for_a_path(each))]
        if others:
            yield "# Refused, with no setting to suggest; 'chioctl why' says more:"
        for each in others:
            by = "" if each.guard == checks.KERNEL else f"{each.guard}: "
            yield from comment(f"- {each.operation} {quoted(each.resource)} ({by}{each.reason})")
        if (more := len(self._usage.refusals) - len(self._refusals)) > 0:
            yield f"# And {plural(more, 'more refusal')}: chioctl receipts --run {self._run.id} --outcome deny"

    def _is_for_the_grant(self, refusal: RefusedCall) -> bool:
        name = refusal.resource
        if refusal.reason != checks.OUTSIDE_THE_GRANT or refusal.operation == "launch":
            return False
        is_held = allowances.is_brokered(name) or (
            self._run.view.holder_of(name) and not self._narrowing.is_by_path(name)
        )
        is_new = name not in self._files and name not in self._brokered  # TOML takes a key only once
        return bool(is_held and is_new and _is_grantable(name))

    def _is_for_a_path(self, refusal: RefusedCall) -> bool:
        name = refusal.resource
        if refusal.reason != checks.OUTSIDE_THE_GRANT or refusal.operation not in allowances.FILE_OPERATIONS:
            return False
        return is_spellable(name) and (self._run.view.holder_of(name) is None or self._narrowing.is_by_path(name))

    def _as_typed(self, name: str) -> str:
        """By way of the link that the run's own option named, since the worker may know it by no other path."""
        host = self._run.view.host_path_of(name)
        for real, typed in self._narrowing.spellings.items():
            if paths.is_under(host, real) and is_spellable(typed):
                return self._from_home(paths.rebase(host, real, typed))
        return self._from_home(host)

    def _from_home(self, path: str) -> str:
        return paths.rebase(path, self._home, "~") if self._home != "/" and paths.is_under(path, self._home) else path


def _section(name: str, lines: Iterable[str]) -> list[str]:
    body = list(lines)
    return [f"[{name}]", *body] if body else []


def _rule(name: str, denied: list[str], named: list[str]) -> list[str]:
    return ["[[rules]]", assignment("name", name), assignment("deny", denied), assignment("paths", named)]


def _is_grantable(resource: str) -> bool:
    with suppress(InputError):
        return allowances.any_resource(resource) == resource and is_spellable(resource) and not _is_odd(resource)
    return False


def _is_odd(resource: str) -> bool:
    return resource.endswith(("/-", ":0")) if allowances.is_brokered(resource) else "*" in resource
