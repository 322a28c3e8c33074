"""Keeping the way to the ledger from a worker. Whoever has CHIO_LEDGER's password can rewrite every fleet budget."""

from urllib.parse import unquote

from msgspec.structs import replace

from chio_sandbox.errors import InputError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import paths
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.resources import writable_under
from chio_sandbox.store.postgres.address import Address

_SHORTEST_SOUGHT = 12  # a shorter password, such as "postgres", turns up in values that have nothing to do with it


def kept_from(spec: RunSpec, url: str) -> RunSpec:
    """Refuses what the user asked to show. A toolchain is shown unasked, so there the files are left out."""
    address = Address(url)
    address.require_unwritable(writable_under(spec))
    shown = (*spec.runtime, *(resource.host for resource in spec.resources))
    if path := next((path for path in address.secret_files if paths.is_under_any(trace(path).real, shown)), None):
        raise InputError(f"the worker could read {path}, which CHIO_LEDGER names", "keep it outside what you grant")
    secrets = [unquote(address.url), *(each for each in address.passwords if len(each) >= _SHORTEST_SOUGHT)]
    for name, value in spec.variables:
        if any(secret in value or secret in unquote(value) for secret in secrets):
            raise InputError(
                f"the variable {name} would hand the worker CHIO_LEDGER's secret, and so a way round every budget",
                "leave it out",
            )
    return replace(spec, settings_files=(*spec.settings_files, *(trace(path).real for path in address.secret_files)))
