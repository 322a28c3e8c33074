"""Which requests may carry a credential. The broker describes each one, and these rules decide."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from msgspec import Struct, json

from chio_sandbox.kernel import globs, models, network
from chio_sandbox.kernel.receipts.canonical import Json

TOOLS = ("read", "write", "push")
FETCH, PUSH = "git-upload-pack", "git-receive-pack"
GRAPHQL, WEBSOCKET = "GRAPHQL", "WEBSOCKET"  # they stand in a rule where a method would
HTTPS_PORT, SSH_PORT = 443, 22
# The server's shell reads the path, so it has only characters that mean nothing there, and is in its normal form.
SSH_REPOSITORY = r"[/~]?\w[\w.+@=-]{0,200}(?:/\.?\w[\w.+@=-]{0,200}){0,20}/?"
_BRANCHES = "refs/heads/"

Need = tuple[str, str]  # a method and a path


class Rules(Struct, frozen=True):
    hosts: tuple[str, ...] = ()  # each HOST[:PORT]
    ssh: tuple[str, ...] = ()  # each USER@HOST[:PORT]
    allow: tuple[str, ...] = ("GET /**",)
    push: tuple[str, ...] = ()  # each [REPOSITORY:]BRANCH
    deny: tuple[str, ...] = ()
    limit: tuple[str, ...] = ("* /**",)  # the most that `allow` can open

    def target_for(self, host: str, port: int | None, is_ssh: bool = False) -> str | None:
        """The entry of `hosts`, or of `ssh`, that covers it. With no port, any will do."""
        for entry in self.ssh if is_ssh else self.hosts:
            pattern, stated = network.split_target(entry.rpartition("@")[2])
            usual = SSH_PORT if is_ssh else HTTPS_PORT
            if network.host_matches(pattern, host) and port in (None, stated or usual):
                return entry
        return None


def tool_of(request: Json) -> str:
    if request.get("git") == PUSH:
        return "push"
    is_get = request.get("method") in ("GET", "HEAD") and not request.get("websocket")
    return "read" if is_get or request.get("git") == FETCH or request.get("graphql") == ["query"] else "write"


def objection(name: str, tool: str, request: Json, rules: Rules) -> str | None:
    """The reason names its own remedy, since git and curl show it too."""
    table = f"under [credentials.{name}]"
    if "path" not in request:  # `chioctl why` asks whether any such request could pass
        writes = any(rule != f"{GRAPHQL} query" and {*parsed(rule)[0]} - {"GET", "HEAD"} for rule in rules.allow)
        key, is_open = ("push", bool(rules.push)) if tool == "push" else ("allow", writes or tool == "read")
        return None if is_open else f"the credential allows no {tool}; permit with an entry in {key} {table}"
    if not rules.target_for(request["host"], request["port"], "ssh" in request) or tool != tool_of(request):
        return f"the credential is not for {network.show_target(request['host'], request['port'])}"
    method, path = request["method"], request["path"]
    verbs = (method, WEBSOCKET) if request.get("websocket") else (method,)
    for verb in verbs:
        if rule := _first(rules.deny, ((verb, form) for form in _readings(path)), is_strict=False):
            return f"{verb} {path} is ruled out by {_toml(rule)}, in deny {table}"
    if request.get("git") == PUSH:
        return _push_objection(request, rules.push, table)
    for ways in _needs(request):
        verb, wanted = ways[0]
        what = f"{verb} {wanted.removeprefix('/') if verb == GRAPHQL else wanted}"
        if not _covers(rules.limit, ways):
            return f"{what} could move a branch or give access, so it is not in limit {table}"
        if not _covers(rules.allow, ways):
            wider = [*rules.allow, re.sub(r"[*\[{]", "?", what)]
            return f"{what} is not allowed; permit with allow = {_toml(wider)} {table}"
    return None


def decoded(path: str) -> str:
    """As a server reads it that decodes escapes of escapes too."""
    while (once := re.sub("%([0-7][0-9A-Fa-f])", lambda found: chr(int(found[1], 16)), path)) != path:
        path = once
    return path


def _needs(request: Json) -> Iterator[list[Need]]:
    """For each thing that the request does, the rules of which one must allow it."""
    plain = (WEBSOCKET if request.get("websocket") else request["method"], request["path"])
    if request.get("git") == FETCH:
        yield [("GET", f"{repository_of(request['path'])}/info/refs"), plain]
    elif "graphql" in request:
        yield from ([(GRAPHQL, f"/{name}"), plain] for name in request["graphql"])
    else:
        yield [plain]


def _covers(rules: tuple[str, ...], ways: list[Need]) -> bool:
    """Some servers decode a path before they split it, so it must match either way."""
    return bool(_first(rules, ways) and _first(map(decoded, rules), [(verb, decoded(path)) for verb, path in ways]))


def _push_objection(request: Json, push: tuple[str, ...], table: str) -> str | None:
    repository = repository_of(request["path"]).strip("/").removesuffix(".git")
    entries = (entry.rpartition(":") for entry in push)
    branches = [branch for where, _, branch in entries if models.matches(repository, where or "*")]
    if not branches:
        wider = [*push, f"{repository}:agent/*" if push else "agent/*"]
        return f"no branch of {repository} may be pushed; name those that may, as in push = {_toml(wider)} {table}"
    for update in request.get("refs", ()):
        ref, branch = update["ref"], update["ref"].removeprefix(_BRANCHES)
        if not update["new"].strip("0"):
            return f"{ref} can't be deleted from a sandbox; do that outside"
        if branch == ref:
            return f"{ref} is not a branch, and only branches can be pushed; push it from outside"
        if not any(models.matches(branch, pattern) for pattern in branches):
            return f"the branch {branch} may not be pushed; permit with push = {_toml([*push, branch])} {table}"
    return None


def repository_of(path: str) -> str:
    return re.sub(f"/(info/refs|{FETCH}|{PUSH})$", "", path)


def _readings(path: str) -> set[str]:
    """What a lenient server may take it for: it may ignore case, a segment's parameters and a format's suffix."""
    forms = {re.sub("/+", "/", re.sub(";[^/]*", "", form)).rstrip("/").lower() for form in (path, decoded(path))}
    return forms | {re.sub(r"\.\w+$", "", form) for form in forms}


def _first(rules: Iterable[str], needs: Iterable[Need], is_strict: bool = True) -> str | None:
    """The first rule that matches one of the needs. One that is not strict also matches all beneath its path."""
    wanted = [(verb, globs.segments(path)) for verb, path in needs]
    matches = globs.matches_whole if is_strict else globs.matches_start
    for rule in rules:
        verbs, patterns = parsed(rule, is_strict)
        for verb, names in wanted:
            is_meant = verb in verbs or (verb == "HEAD" and "GET" in verbs) or ("*" in verbs and verb != GRAPHQL)
            if is_meant and any(matches(pattern, names) for pattern in patterns):
                return rule
    return None


@cache
def parsed(rule: str, is_case_sensitive: bool = True) -> tuple[list[str], list[globs.Pattern]]:
    verbs, _, pattern = rule.partition(" ")
    pattern = (
        f"/{pattern}" if verbs == GRAPHQL else pattern if is_case_sensitive else decoded(pattern).lower().rstrip("/")
    )
    return verbs.split(","), list(map(globs.compiled, globs.alternatives(pattern)))


def _toml(value: str | list[str]) -> str:
    return json.format(json.encode(value), indent=0).decode()
