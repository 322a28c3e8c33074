"""The table of HTTP brokers. Each has a process of its own, and ports on the worker's private loopback."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from msgspec import Struct

from chio_sandbox.brokers.net.variables import NetSettings
from chio_sandbox.kernel import network
from chio_sandbox.kernel.tokens import rights
from chio_sandbox.planning.spec import RunSpec

MAX_FORWARDS = 100


class BrokerVariables(Protocol):
    """A light module of a broker's, which the supervisor loads."""

    def variables(self, settings: Any, origin: str, /) -> dict[str, str]:
        """What leads the worker's programs to the broker."""

    def host_variables(self, settings: Any, /) -> list[str]:
        """The names of those that the broker's process needs from the host, such as keys."""


class HttpBroker(Struct, frozen=True):
    name: str  # of its listener
    port: int  # just above the range that Linux hands out, so that no server of the worker's meets it by chance
    package: str  # in `brokers`, with a `server.serve`; it is also the only server that the broker's calls may name
    variables_module: str
    settings: Callable[[RunSpec], object]  # false if the run has no use for the broker, which is then never loaded
    is_expected: Callable[[RunSpec], bool] = lambda spec: True  # if not, it has no port, and loads at its first use
    more_ports: Callable[[RunSpec], list[tuple[str, int]]] = lambda spec: []
    more_sockets: tuple[str, ...] = ()  # the names of its other sockets in the sandbox
    # The functions of `launcher_tables.py` that it needs. For each, it gets a socket to the launcher, by that name.
    tables: Callable[[RunSpec], list[str]] = lambda spec: []
    host_listeners: Callable[[RunSpec], Iterable[tuple[str, int]]] = lambda spec: []  # opens them, each with its name

    def module(self, name: str) -> str:
        return f"chio_sandbox.brokers.{self.package}.{name}"

    def load_variables(self) -> BrokerVariables:
        return importlib.import_module(self.module(self.variables_module))

    def ports(self, spec: RunSpec) -> list[tuple[str, int]]:
        return [(self.name, self.port), *self.more_ports(spec)] if self.is_expected(spec) else []


def _has_network(spec: RunSpec) -> bool:
    return bool(spec.credentials) or any("connect" in operations for operations in spec.grant.values())


def reachable(spec: RunSpec) -> rights.Rights:
    """The grant, and the hosts of its credentials. It says where the broker listens, and grants nothing."""
    hosts = (network.split_target(host) for rules in spec.credential_rules.values() for host in rules.hosts)
    return {
        **spec.grant,
        **{f"/net/{network.show_target(h, port or 443)}": frozenset({"connect"}) for h, port in hosts},
    }


def _net(spec: RunSpec) -> NetSettings:
    credentials = {name: each.for_broker() for name, each in spec.credentials.items()}
    return NetSettings(_has_network(spec), credentials, spec.authority, spec.sockets, spec.published)


def _published(spec: RunSpec) -> Iterator[tuple[str, int]]:
    if spec.published:
        from chio_sandbox.brokers.net import publishing

        yield from publishing.listeners(spec.published)


def _forwards(spec: RunSpec) -> list[tuple[str, int]]:
    return [("forward", port) for port in forwarded(reachable(spec))]


BROKERS = (
    HttpBroker("models", 61001, "models", "routes", lambda spec: spec.routes),
    HttpBroker("tools", 61002, "tools", "servers", lambda spec: spec.servers, tables=lambda spec: ["tool_servers"]),
    HttpBroker(
        "proxy",
        61003,
        "net",
        "variables",
        _net,
        is_expected=_has_network,
        more_ports=_forwards,
        more_sockets=("forward", "held", "announced", "names", "supply", "ports", "socket", "news"),
        host_listeners=_published,
        tables=lambda spec: ["sockets"] * bool(spec.sockets) + ["ssh"] * spec.has_ssh,
    ),
)
PORTS = {broker.name: broker.port for broker in BROKERS}


def used_by(spec: RunSpec) -> list[HttpBroker]:
    return [broker for broker in BROKERS if broker.settings(spec)]


def origin(name: str) -> str:
    return f"http://127.0.0.1:{PORTS[name]}"


def forwarded(granted: rights.Rights) -> list[int]:
    return sorted({right.port for right in rights.each(granted) if right.port and right.host in network.LOCALHOST})


def foreign_addresses(granted: rights.Rights) -> tuple[str, ...]:
    hosts = {right.host for right in rights.each(granted) if right.host and right.host not in network.LOCALHOST}
    return tuple(sorted(host for host in hosts if host.startswith("127.") and network.is_address(host)))


def ports(spec: RunSpec) -> list[tuple[str, int]]:
    return [port for broker in used_by(spec) for port in broker.ports(spec)]


def with_variables(plain: Mapping[str, str], spec: RunSpec) -> dict[str, str]:
    brokers: dict[str, str] = {}
    for broker in used_by(spec):
        brokers |= broker.load_variables().variables(broker.settings(spec), origin(broker.name))
    if spec.credentials:
        from chio_sandbox.planning import credential_view

        brokers |= credential_view.variables(spec, PORTS["proxy"])
    given = dict(spec.variables)
    if "JAVA_TOOL_OPTIONS" in plain.keys() & given.keys():  # ours names the trust store
        given["JAVA_TOOL_OPTIONS"] = f"{plain['JAVA_TOOL_OPTIONS']} {given['JAVA_TOOL_OPTIONS']}"
    return {**plain, **brokers, **given}
