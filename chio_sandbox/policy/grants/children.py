"""What a child grant is to say, from the options that ask for it."""

from chio_sandbox.config import units
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import Settings, error_context
from chio_sandbox.errors import InputError
from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT
from chio_sandbox.kernel import fleet, paths
from chio_sandbox.kernel.tokens import rights, token_format
from chio_sandbox.kernel.tokens.issuing import Terms
from chio_sandbox.kernel.tokens.lineage import Verified
from chio_sandbox.kernel.tokens.rights import DELEGATE
from chio_sandbox.policy.grants import stored_grants


def terms(parent: Verified, typed: Settings, options: RunOptions, inherits: str | None = paths.WORKSPACE) -> Terms:
    """For the parent's own agent. It keeps the rights under `inherits`, unless `typed` names something there."""
    asked: dict[str, frozenset[str]] = {}
    if inherits and not any(paths.is_under(each.prefix, inherits) for each in typed.allowances):
        held = rights.of_scope(parent.scope).items()
        asked = {name: ops - {DELEGATE} for name, ops in held if DELEGATE in ops and paths.is_under(name, inherits)}
    for each in typed.allowances:
        asked[each.prefix] = asked.get(each.prefix, frozenset()) | each.operations
    asked |= _outside_git(parent, asked)
    if typed.is_delegable:
        asked = {name: operations | {DELEGATE} for name, operations in asked.items()}
    values = typed.values
    limits = values.get("expires"), values.get("max_calls"), values.get("budget"), _share(options)
    return Terms(
        stored_grants.new_id(fleet.is_shared(parent.token.id)), parent.token.subject, asked, *limits, typed.needs_proof
    )


def _outside_git(parent: Verified, asked: rights.Rights) -> rights.Rights:
    """A linked work tree's git directory goes with the workspace's `.git`, as far as the parent can pass it on."""
    held = rights.of_scope(parent.scope).get(OUTSIDE_GIT, frozenset())
    if DELEGATE not in held or any(paths.is_under(name, OUTSIDE_GIT) for name in asked):
        return {}
    covering = (ops for name, ops in asked.items() if paths.is_under(f"{paths.WORKSPACE}/.git", name))
    operations = held & frozenset[str]().union(*covering)
    return {OUTSIDE_GIT: operations} if operations - {DELEGATE} else {}


def _share(options: RunOptions) -> int | None:
    if (share := options.share) is None:
        return None
    with error_context(options.label("share")):
        if isinstance(share, str) and share.strip().endswith("%"):
            share = units.count(share.strip().removesuffix("%"), least=0) * token_format.WHOLE_SHARE // 100
        if (bps := units.count(share, least=0)) > token_format.WHOLE_SHARE:
            raise InputError(f"{bps} is more than the whole", f"give from 0 to {token_format.WHOLE_SHARE} basis points")
    return bps
