"""Giving a run the model routes, tool servers and credentials that its trusted settings define."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from chio_sandbox import text
from chio_sandbox.brokers.credentials.credential import Credential, Unlocked
from chio_sandbox.brokers.models import routes
from chio_sandbox.brokers.tools import servers
from chio_sandbox.config.settings import Settings
from chio_sandbox.errors import InputError, at_origin
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens import rights
from chio_sandbox.planning import broker_ports
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.resources import writable_under

_Served = TypeVar("_Served")
_BY_HASH = r"[0-9a-f]{8}\.\d+"  # the only names that OpenSSL looks for


def connected(spec: RunSpec, sources: list[Settings], environ: Mapping[str, str], notices: list[str]) -> RunSpec:
    """`sources` ends with the options, and `spec` has its variables already."""

    def usable(top: str, find: Callable[[str], _Served]) -> dict[str, _Served]:
        found = {}
        for name in rights.names_under(spec.grant, top):
            try:
                found[name] = find(name)
            except InputError as error:
                if spec.token is None:
                    asked = (each for source in reversed(sources) for each in source.allowances)
                    origin = next(each.origin for each in asked if paths.is_under(each.prefix, f"{top}/{name}"))
                    raise at_origin(origin, error) from None
                notices.append(f"this run goes without {top}/{name}: {error}")  # the rest of the grant still serves
        return found

    if spec.published or spec.granted("connect"):
        from chio_sandbox.policy import host_sockets

        spec = host_sockets.located(spec, notices)
    spec = replace(
        spec,
        routes=usable("/models", lambda name: _route(name, spec, sources, environ)),
        servers=usable("/tools", lambda name: _server(name, spec, sources, environ)),
        credentials=usable("/credentials", lambda name: _credential(name, spec, sources, environ)),
    )
    if spec.credentials:
        from chio_sandbox.brokers.credentials.certificates import new_authority

        spec = replace(spec, authority=new_authority())
    if spec.certificates and (spec.routes or spec.servers or spec.credentials):
        writable = writable_under(spec)
        notices += [
            f"the brokers don't trust {path}, since a worker can write there; keep certificates outside the project"
            for path in spec.certificates
            if writable.controls(trace(path))
        ][:1]
    defined = {name for source in sources for name in source.servers}
    notices += [
        f"{rule.origin}: the rule {rule.name} names {path}, and no such tool server is defined; check its name"
        for rule in (spec.rules if spec.servers else ())
        for path in rule.paths
        if "invoke" in rule.deny and path.split("/")[2] not in defined
    ]
    check_forwards(spec)
    _refuse_keys_in(dict(spec.variables), spec, environ)
    if url := environ.get("CHIO_LEDGER"):
        from chio_sandbox.policy import ledger_secrets

        spec = ledger_secrets.kept_from(spec, url)
    return spec


def as_defined(spec: RunSpec, sources: list[Settings], environ: Mapping[str, str]) -> RunSpec:
    """With every route and server, granted or not, for judging calls that nobody will make."""
    known = routes.combined(environ, (route for source in sources for route in source.routes))
    return replace(
        spec,
        routes=known,
        servers={name: each for source in sources for name, each in source.servers.items()},
        credentials={name: Unlocked(each) for name, each in _credentials(sources).items()},
    )


def ca_files(sources: list[Settings]) -> list[str]:
    """They decide who gets a key, so they count as settings. The system's must stay in the worker's view."""
    named = (each.ca_file for source in sources for each in source.credentials)
    return [path for path in named if path and not paths.is_under_any(path, ("/etc", "/usr"))]


def certificates(environ: Mapping[str, str]) -> Iterator[str]:
    """A directory's entries may be symlinks to anywhere. The system's are many, and lead to the system's."""
    yield from map(os.path.abspath, filter(None, [environ.get("SSL_CERT_FILE")]))
    for directory in map(os.path.abspath, filter(None, environ.get("SSL_CERT_DIR", "").split(":"))):
        yield directory
        if not paths.is_under_any(directory, ("/etc", "/usr")):
            with suppress(OSError):
                yield from (f"{directory}/{name}" for name in os.listdir(directory) if re.fullmatch(_BY_HASH, name))


def require_priced_route(spec: RunSpec, sources: list[Settings], environ: Mapping[str, str]) -> None:
    """A budget that bounds nothing would pass for a limit on a key that the worker has by other means."""
    known, granted = as_defined(spec, sources, environ).routes, rights.names_under(spec.grant, "/models")
    if not granted:
        raise InputError(
            "it bounds only calls through a model route, and none is granted",
            "add one, such as --model default, or leave it out",
        )
    if all(name in known and not routes.is_priced(known[name]) for name in granted):
        raise InputError(
            f"it would bound nothing, since calls to {' and '.join(granted)} are free",
            f"leave it out, or give a price under [models.{granted[0]}]",
        )


def _route(name: str, spec: RunSpec, sources: list[Settings], environ: Mapping[str, str]) -> routes.Route:
    known = routes.combined(environ, (route for source in sources for route in source.routes))
    if name not in known:
        raise InputError(f"there is no model route {name}", _remedy("models", name, list(known)))
    if fault := routes.unusable(known[name], environ):
        raise fault
    if spec.budget_cents is None and spec.token is None and routes.is_priced(known[name]):
        raise InputError(f"the model route {name} costs money, so it needs a budget", "add one, such as --budget 2")
    return known[name]


def _server(name: str, spec: RunSpec, sources: list[Settings], environ: Mapping[str, str]) -> servers.ToolServer:
    known = {name: server for source in sources for name, server in source.servers.items()}
    if name not in known:
        raise InputError(f"there is no tool server {name}", _remedy("tools", name, list(known)))
    return servers.located(known[name], environ, writable_under(spec).covers)


def _credential(name: str, spec: RunSpec, sources: list[Settings], environ: Mapping[str, str]) -> Unlocked:
    from chio_sandbox.policy.credentials import unlocked  # it loads ssl and subprocess

    if name not in (known := _credentials(sources)):
        raise InputError(f"there is no credential {name}", _remedy("credentials", name, list(known)))
    return unlocked(known[name], environ, writable_under(spec))


def _credentials(sources: list[Settings]) -> dict[str, Credential]:
    from chio_sandbox.brokers.credentials import ready_made

    return ready_made.combined(each for source in sources for each in source.credentials)


def _remedy(kind: str, name: str, known: list[str]) -> str:
    defining = f"define [{kind}.{name}] in trusted settings"
    return f"{defining}, or {text.choices(name, known)}" if known else defining


def check_forwards(spec: RunSpec) -> None:
    forwards = broker_ports.forwarded(broker_ports.reachable(spec))
    if taken := set(forwards) & set(broker_ports.PORTS.values()):
        raise InputError(f"--net localhost:{min(taken)}: the sandbox's brokers use that port", "move the host's server")
    if len(forwards) > broker_ports.MAX_FORWARDS:
        raise InputError(
            f"--net: at most {broker_ports.MAX_FORWARDS} ports of localhost can be forwarded", "name fewer"
        )


def _refuse_keys_in(variables: Mapping[str, str], spec: RunSpec, environ: Mapping[str, str]) -> None:
    for credential, each in spec.credentials.items():
        if name := next((name for name, value in variables.items() if each.key and each.key in value), None):
            raise InputError(
                f"the variable {name} would hand the worker the key of the credential {credential}",
                "leave it out, since the broker adds the key",
            )
    for route in spec.routes.values():
        key = routes.key_of(route, environ)
        if name := next((name for name, value in variables.items() if key and value.strip() == key), None):
            raise InputError(
                f"the variable {name} would hand the worker the key of the route {route.name}, and so a way round "
                "the budget",
                "leave it out, since the broker adds the key",
            )
