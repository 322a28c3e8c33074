"""The host paths that programs outside the sandbox rely on. They were chosen at launch, as no worker could write them.

So whatever lets a worker write more, a further grant or a tool server's own, must leave all of them alone.
"""

from collections.abc import Iterable, Iterator, Mapping

from chio_sandbox.brokers.tools import servers
from chio_sandbox.errors import InputError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.planning import worker_trust
from chio_sandbox.planning.environment import is_our_python, loading_paths
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.resources import writable_under

Reliance = tuple[str, str]  # a path, and what relies on it


def require_unwritable(relied: Iterable[Reliance], tops: Iterable[str]) -> None:
    writable = WorkerWritable(tops)
    for path, user in relied if writable.tops else ():
        if writable.controls(trace(path)):
            raise InputError(
                f"the worker could then change {path}, on which {user} relies",
                "grant less, or start a run with that -w",
            )


def of_run(spec: RunSpec, environ: Mapping[str, str]) -> Iterator[Reliance]:
    """`spec` has the grant of the launch. Its settings files and `certificates` have a guard instead."""
    writable = writable_under(spec)
    for name, entries in loading_paths(environ, writable).items():
        yield from ((entry, f"a broker's {name}") for entry in entries if not is_our_python(entry))
    for path in set(worker_trust.bundles_named(environ, writable)) - set(spec.certificates):
        yield path, "a broker's trust in servers"
    if url := environ.get("CHIO_LEDGER"):
        from chio_sandbox.store.postgres.address import Address

        yield from ((path, "the link to the ledger") for path in Address(url).paths)
    for each in (spec, *spec.server_runs.values()):
        yield from _of_services(each, environ)


def _of_services(spec: RunSpec, environ: Mapping[str, str]) -> Iterator[Reliance]:
    yield from ((each.real, "a granted socket") for each in spec.sockets if not each.identity)
    for name, server in spec.servers.items():
        used = (*server.path.split(":"), *servers.used_paths(server, environ)) if server.command else ()
        yield from ((path, f"the tool server {name}") for path in used)
    for name, each in spec.credentials.items():
        yield from ((path, f"ssh, for the credential {name},") for path in each.ssh_paths)
        if each.settings.ca_file:
            yield each.settings.ca_file, f"the credential {name}"
