"""Where a worker finds the model, tool and network brokers: ports on its private loopback."""

import socket
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from chio_sandbox.brokers.models import routes
from chio_sandbox.brokers.net import variables as proxy
from chio_sandbox.brokers.tools import servers
from chio_sandbox.kernel import network, rights
from chio_sandbox.supervisor.channel import Channel, step
from chio_sandbox.supervisor.spec import RunSpec

# Just above the range that Linux hands out, so that no server of the worker's meets one by chance.
PORTS = {"models": 61001, "tools": 61002, "proxy": 61003}
MAX_FORWARDS = 100
_BACKLOG = 512


def origin(name: str) -> str:
    return f"http://127.0.0.1:{PORTS[name]}"


def forwarded(granted: rights.Rights) -> list[int]:
    return sorted({right.port for right in rights.each(granted) if right.port and right.host in network.LOCALHOST})


def ports(spec: RunSpec) -> list[tuple[str, int]]:
    """A broker that the grant gives no use for has no port, and is never loaded."""
    wanted = {"models": spec.routes, "tools": spec.servers, "proxy": _has_network(spec)}
    return [(name, PORTS[name]) for name in PORTS if wanted[name]] + [
        ("forward", port) for port in forwarded(spec.grant)
    ]


def files(spec: RunSpec) -> dict[str, str]:
    return proxy.files() if _has_network(spec) else {}


def with_variables(plain: Mapping[str, str], spec: RunSpec) -> dict[str, str]:
    brokers = {
        **routes.variables(spec.routes, origin("models")),
        **(servers.variables(spec.servers, origin("tools")) if spec.servers else {}),
        **(proxy.variables(origin("proxy")) if _has_network(spec) else {}),
    }
    given = dict(spec.variables)
    if "NODE_OPTIONS" in brokers.keys() & given.keys():
        given["NODE_OPTIONS"] += f" {brokers['NODE_OPTIONS']}"
    return {**plain, **brokers, **given}


def open_all(wanted: list[tuple[str, int]], channel: Channel) -> None:
    """In the worker's network namespace. The supervisor gets the sockets, and nothing inside keeps one."""
    if not wanted:
        return
    with ExitStack() as stack, step("listen on the sandbox's loopback"):
        made = []
        for name, port in wanted:
            made.append((name, stack.enter_context(socket.create_server(("127.0.0.1", port), backlog=_BACKLOG))))
            if name == "forward":
                with suppress(OSError):  # this Linux may have no IPv6
                    made.append(
                        (name, stack.enter_context(socket.create_server(("::1", port), family=socket.AF_INET6)))
                    )
        channel.send("listeners", [listener.fileno() for _, listener in made], names=[name for name, _ in made])


def _has_network(spec: RunSpec) -> bool:
    return any("connect" in operations for operations in spec.grant.values())
