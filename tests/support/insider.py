"""chio-run, with a test's code inside one of its own processes: insider.py WHERE SOURCE ARGUMENT...

WHERE is "supervisor", "anchor", "init", "tracer" (the seccomp back end's init), "launcher", or a broker's package.
SOURCE runs there and may call `probe`, which makes its attempts twice: just before the process confines itself,
and where it then does its work.
"""

import json
import os
import socket  # noqa: F401
import subprocess  # noqa: F401
import sys
from functools import partial
from importlib import import_module

# For each process: the function that confines it, and the one that it then spends the run in.
PLACES = {
    "supervisor": ("supervisor.serving:confine_supervisor", "supervisor.loop:Watch.until_gone"),
    "supervisor's thread": ("supervisor.serving:confine_supervisor", "supervisor.log_sync:Syncing._sync_until_stopped"),
    "anchor": ("confine.namespaces.anchor:os.chroot", "confine.namespaces.echoing:serve"),
    "init": ("confine.namespaces.init:_confine_init", "confine.namespaces.init:Init._reap_until_exit"),
    "tracer": ("confine.seccomp.init:inside.enter", "confine.seccomp.init:Init._reap_until_exit"),
    "launcher": ("brokers.launcher:_confine", "brokers.launcher:_serve"),
    **{name: ("brokers.http.main:_confine", f"brokers.{name}.server:serve") for name in ("models", "tools", "net")},
}


def before(place, action):
    module, _, path = place.partition(":")
    holder, (*owners, name) = import_module(f"chio_sandbox.{module}"), path.split(".")
    for owner in owners:
        holder = getattr(holder, owner)
    original = getattr(holder, name)
    setattr(holder, name, lambda *arguments, **options: (action(), original(*arguments, **options))[1])


def succeeds(source):
    try:
        exec(source, globals())
    except OSError:
        return False
    return True


def probe(where, report, attempts):
    """Each round appends a line to the file `report`, with the names of the attempts that succeeded."""
    from chio_sandbox.linux import process

    fd, close_all_but = os.open(report, os.O_WRONLY | os.O_APPEND), process.close_all_but
    process.close_all_but = lambda *kept: close_all_but(*kept, fd)

    def attempt_all():
        os.write(fd, json.dumps([name for name, source in attempts.items() if succeeds(source)]).encode() + b"\n")

    for place in PLACES[where]:
        before(place, attempt_all)


def run_here(where, source):
    exec(source, {**globals(), "probe": partial(probe, where)})


def main():
    from chio_sandbox.cli.start import main as chio_run
    from chio_sandbox.linux import own_python

    where, source = sys.argv.pop(1), sys.argv.pop(1)
    is_apart = PLACES[where][0].startswith("brokers.")
    with open(__file__) as file:
        itself = f"{file.read()}\nrun_here({where!r}, {source!r})"
    module = PLACES[where][1].partition(":")[0] if is_apart else "confine.afresh"
    run = f"exec({itself!a}, {{'__name__': ''}})\n".replace("{", "{{").replace("}", "}}")
    if not where.startswith("supervisor"):
        inject = f"if 'chio_sandbox.{module}' in (*sys.argv, '{{module}}'): {run}"
        own_python._START = own_python._START.replace("from {module}", inject + "from {module}")
    else:
        run_here(where, source)
    chio_run()


if __name__ == "__main__":
    main()
