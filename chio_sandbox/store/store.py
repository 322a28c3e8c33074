"""An open state folder."""

import os
from types import TracebackType
from typing import TYPE_CHECKING, Self

from chio_sandbox.kernel.errors import StateError
from chio_sandbox.store.database import Database
from chio_sandbox.store.state import StateFolder

if TYPE_CHECKING:
    from chio_sandbox.kernel.signing import Signer


class Store:
    def __init__(self, folder: StateFolder) -> None:
        folder.create()
        self.folder = folder
        self.database = Database(folder.database, was_used=os.path.lexists(folder.kernel_key))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.database.close()

    def kernel_signer(self) -> "Signer":
        """A key is made only for a new store: a fresh one would silently disown every earlier receipt."""
        return self._pinned_signer("kernel_key", self.folder.kernel_key, must_exist=self.folder.has_logs())

    def agent_signer(self, agent: str) -> "Signer":
        """An agent keeps its key, since grants and receipts know it by nothing else."""
        return self._pinned_signer(f"agent_key:{agent}", self.folder.agent_key(agent), must_exist=False)

    def _pinned_signer(self, setting: str, path: str, *, must_exist: bool) -> "Signer":
        from chio_sandbox.store import keys

        known = self.database.setting(setting)
        signer = (keys.load if known or must_exist else keys.load_or_create)(path)
        if known is None:
            self.database.set_once(setting, signer.public_key)
        elif known != signer.public_key:
            raise StateError(
                f"{path}: not the key that this folder's receipts name; "
                "restore the original, or set CHIO_HOME to a new folder"
            )
        return signer
