"""An open state folder."""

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
        self.database = Database(folder.database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.database.close()

    def kernel_signer(self) -> "Signer":
        """A key is made only for a new store: a fresh one would silently disown every earlier receipt."""
        from chio_sandbox.store import keys

        known = self.database.setting("kernel_key")
        signer = (keys.load if known else keys.load_or_create)(self.folder.kernel_key)
        if known is None:
            self.database.set_once("kernel_key", signer.public_key)
        elif known != signer.public_key:
            raise StateError(
                f"{self.folder.kernel_key}: not the key that signed this folder's receipts; "
                "restore the original, or set CHIO_HOME to a new folder"
            )
        return signer

    def agent_signer(self, agent: str) -> "Signer":
        from chio_sandbox.store import keys

        return keys.load_or_create(self.folder.agent_key(agent))
