"""The two writes that can't wait for a database that is locked or full: a revocation, and the end of a run.

Each is left as a note beside the database. A note counts at once, and whoever next finds the database free enters it.
"""

import os
from contextlib import suppress
from typing import Any, Literal

import msgspec

from chio_sandbox.errors import StateError
from chio_sandbox.store.logs import sync_dir
from chio_sandbox.store.sqlite.database import Database

Kind = Literal["revoked", "finished"]

_SECONDS_FOR_A_LOCK = 1
# Entering a note twice changes nothing.
REVOKING = "UPDATE grants SET revoked_at = ?, revoked_by = ? WHERE id = ? AND revoked_at IS NULL"
_STATEMENTS: dict[Kind, str] = {
    "revoked": REVOKING,
    "finished": "UPDATE runs SET receipts = ?, head = ?, allowed = ?, refused = ?, spent = ? WHERE id = ?",
}


class DeferredWrites:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._directory = f"{os.path.dirname(database.path)}/late"

    def notes(self, kind: Kind) -> dict[str, list[Any]]:
        """The pending notes. Read them before the database, or a note entered in between would be missed."""
        found = {}
        try:
            with suppress(FileNotFoundError):
                for name in os.listdir(self._directory):
                    if name.startswith(f"{kind}."):
                        with suppress(FileNotFoundError):
                            found[name.partition(".")[2]] = msgspec.json.decode(
                                os.readlink(f"{self._directory}/{name}")
                            )
        except (OSError, msgspec.DecodeError) as error:
            raise StateError(
                f"{self._directory}: can't be read ({error})", "check its permissions and content"
            ) from None
        return found

    def enter_notes(self) -> None:
        """Move the pending notes into the database, if that needs no waiting."""
        with suppress(StateError, OSError):
            for kind, statement in _STATEMENTS.items():
                for key, values in self.notes(kind).items():
                    with self._db.transaction(patience=0, durably=True):
                        self._db.rows(statement, *values, key)
                    os.unlink(f"{self._directory}/{kind}.{key}")

    def write(self, kind: Kind, key: str, *values: object) -> None:
        try:
            with self._db.transaction(_SECONDS_FOR_A_LOCK, durably=kind == "revoked"):
                self._db.rows(_STATEMENTS[kind], *values, key)
        except StateError as error:
            try:
                self._leave_note(f"{self._directory}/{kind}.{key}", msgspec.json.encode(values))
            except OSError:
                raise error from None

    def _leave_note(self, path: str, text: bytes) -> None:
        os.makedirs(self._directory, mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(text, path)  # a symlink appears whole or not at all
        for directory in (self._directory, os.path.dirname(self._directory)):
            sync_dir(directory)
