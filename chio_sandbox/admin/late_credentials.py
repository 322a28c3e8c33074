"""Fetching the keys for `chioctl allow --credential`, from the settings that the run has and the caller's variables."""

import os

from chio_sandbox.brokers.credentials import ready_made
from chio_sandbox.brokers.credentials.credential import Unlocked
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import Settings, from_options
from chio_sandbox.errors import InputError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.policy import credentials, sources
from chio_sandbox.policy.resources import Resources
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import resumable
from chio_sandbox.text import choices


def unlocked(store: Store, run: RunStatus, options: RunOptions, home: str) -> dict[str, Unlocked]:
    typed = from_options(options, options.cwd or "/", home)
    written = (trace(path.path).real for path, operations in typed.host_paths if "write" in operations)
    writable = WorkerWritable((*store.host.past().writable, run.computer or "/", *written))
    known = ready_made.combined(each for source in _settings(store, run, home, writable) for each in source.credentials)
    found = {}
    for name in {each.prefix.split("/")[2] for each in typed.allowances if paths.is_under(each.prefix, "/credentials")}:
        if (credential := known.get(name)) is None:
            remedy = f"define [credentials.{name}] in trusted settings, or {choices(name, list(known))}"
            raise InputError(f"there is no credential {name}", remedy)
        if credential.rules.ssh:
            raise InputError(f"the credential {name} runs ssh, which a live run can't begin to do", "start a new one")
        found[name] = credentials.unlocked(credential, os.environ, writable)
    return found


def _settings(store: Store, run: RunStatus, home: str, writable: WorkerWritable) -> list[Settings]:
    """As they are now, so that a credential can be defined during the run, unless a worker may have changed them."""
    if not (record := resumable.read(store.directory, run.id)):
        raise InputError(f"run {run.id} has not begun yet", "try again")
    options, root = record.options, run.computer or "/"
    typed = Settings("the command line", options.cwd or "/", home)
    chosen = options.config and typed.host_path(options.config, "--config").path
    if chosen and (not os.path.isfile(chosen) or paths.is_under_any(chosen, ("/dev/fd", "/dev/stdin", "/proc"))):
        raise InputError(f"{chosen}, the run's settings, can't be read again", "start a run with that --credential")
    found = sources.load(
        options, typed, Resources(root, home, store.directory, store.host.past()), os.environ, store.directory
    )
    # An untrusted file has no say in a credential. One that was trusted may have narrowed it.
    before, now = ({k: v for k, v in each.items() if k != "untrusted"} for each in (record.digests, found.digests))
    exposed = chosen if chosen and writable.controls(trace(chosen)) else None
    sources.require_unchanged(before, now, root, run.id, exposed, "start a run with that --credential")
    return found.in_order
