"""One [credentials.NAME] table."""

import os
import re
from collections.abc import Callable
from typing import Any

from chio_sandbox import text
from chio_sandbox.brokers.credentials.credential import Credential
from chio_sandbox.brokers.credentials.ready_made import READY_MADE
from chio_sandbox.brokers.models.routes import url_fault
from chio_sandbox.config.settings import Settings, error_context
from chio_sandbox.config.toml_values import string, strings, table
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import credentials, network
from chio_sandbox.kernel.credentials import GRAPHQL, Rules

_WORDS = {  # none is quoted in a message, since the likely mistake is to paste the key itself
    "key_env": ("[A-Za-z_][A-Za-z0-9_]{0,99}", 'the name of a variable, such as "FORGE_TOKEN", and not the key'),
    "header": ("(?i)(?!host$|content-|transfer-|connection$)[a-z][a-z0-9-]{0,60}", 'a name such as "X-Api-Key"'),
    "username": ("[!-9;-~]{1,200}", "a user's name, with no space or colon"),
    "like": ("|".join(READY_MADE), f"one of {', '.join(READY_MADE)}"),
}


def read_credential(name: str, value: object, origin: str, settings: Settings) -> Credential:
    """Only what the table states; `ready_made.combined` lays it over what came before."""
    if isinstance(value, dict) and {"key", "token", "password"} & value.keys():
        raise InputError(f"{origin}: a key doesn't belong in a file", "export it, and name its variable with key_env")
    given = table(value, origin, (*_LISTS, *_WORDS, "key_command", "ssh_command", "ca_file", "url"))
    rules: dict[str, tuple[str, ...]] = {}
    fields: dict[str, Any] = {}
    for key, entry in given.items():
        where = f"{origin}.{key}"
        if key in _LISTS:
            entries = strings(entry, where)
            with error_context(where):
                rules[key] = tuple(map(_LISTS[key], entries))
        elif key.endswith("_command"):
            fields[key] = _command(strings(entry, where), where, settings)
        elif key == "ca_file":
            fields[key] = settings.host_path(string(entry, where), where).path
        elif key == "url":
            if fault := url_fault(url := string(entry, where), "https://HOST/simple/"):
                raise InputError(f"{where}: it {fault}")
            fields[key] = url
        elif re.fullmatch(_WORDS[key][0], string(entry, where)):
            fields[key] = (entry,) if key == "key_env" else entry
        else:
            raise InputError(f"{where}: expected {_WORDS[key][1]}")
    if "url" in fields and "hosts" not in rules:
        with error_context(f"{origin}.url"):
            rules["hosts"] = (_host(fields["url"].split("/")[2]),)
    if any(rule.startswith(GRAPHQL) for rule in rules.get("deny", ())):
        raise InputError(f"{origin}.deny: a mutation can be disguised", "list those that may pass in allow")
    return Credential(name, Rules(**rules), stated=frozenset((*rules, *fields)), **fields)


def _host(entry: str) -> str:
    host, port = network.parse_target(entry)
    if "*" in host.split(".")[-2:]:
        raise InputError(f"{entry!r} would send the key to anyone", "name its hosts, as in '*.example.com'")
    return network.show_target(host, port)


def _ssh(entry: str) -> str:
    user, _, target = entry.rpartition("@")
    if (
        not re.fullmatch(r"\w[\w.-]{0,63}", user, re.ASCII)
        or "*" in target
        or re.search(":[^0-9]", target.split("]")[-1])
    ):
        raise InputError(f"{entry[:80]!r} is not USER@HOST[:PORT]", 'write it like "git@github.com"')
    return f"{user}@{_host(target)}"


def _rule(entry: str) -> str:
    if not (rule := re.fullmatch(r"\s*(\*|[A-Za-z]+(?:,[A-Za-z]+)*)\s+([!-~]{1,1000})\s*", entry)):
        raise InputError(f"{entry[:80]!r} is not a method and a path", 'write it like "GET /repos/app/**"')
    verbs, pattern = rule[1].upper(), rule[2]
    if pattern.startswith("/") == (verbs == GRAPHQL):
        raise InputError(f"{entry[:80]!r} matches nothing", 'write it like "GET /repos/**" or "GRAPHQL createIssue"')
    if re.search(r"\?\w+=", pattern):
        raise InputError(f"{entry[:80]!r} has a query, and only the path is judged", "remove it")
    normal = f"{verbs} {re.sub('%..', lambda escape: escape[0].upper(), pattern)}"
    credentials.parsed(normal)  # it refuses too many braces
    return normal


def _branch(entry: str) -> str:
    repository, colon, branch = entry.rpartition(":")
    branch = branch.removeprefix("refs/heads/")
    if not re.fullmatch(r"[^\0- ~^\\]{1,250}", branch) or branch.startswith("refs/"):
        raise InputError(f"{text.shown(entry[:80])!r} is not a branch", 'write it like "agent/*" or "acme/app:agent/*"')
    return repository.strip("/").removesuffix(".git") + colon + branch


def _command(words: list[str], origin: str, settings: Settings) -> tuple[str, ...]:
    if not words or not words[0]:
        raise InputError(f"{origin}: it is empty", 'name the program, as in ["gh", "auth", "token"]')

    def located(word: str, is_path: bool) -> str:
        return settings.host_path(word, origin).path if is_path and not os.path.isabs(word) else word

    program, *arguments = words
    return located(program, "/" in program), *(
        located(word, word.startswith(("./", "../", "~/"))) for word in arguments
    )


_LISTS: dict[str, Callable[[str], str]] = {
    "hosts": _host,
    "ssh": _ssh,
    "allow": _rule,
    "deny": _rule,
    "limit": _rule,
    "push": _branch,
}
