"""What concerns only this machine, and so stays in its state.db whichever back end holds the shared state.

`chioctl gc` removes none of it, since it guards later runs.
"""

import os
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from chio_sandbox.errors import StateError
from chio_sandbox.store.sqlite.database import Database
from chio_sandbox.store.state_dir import Past

if TYPE_CHECKING:
    from chio_sandbox.store.retention import Retention


class HostState:
    def __init__(self, database: Database) -> None:
        self._db = database

    def setting(self, name: str) -> str | None:
        value: str | None = self._db.one("SELECT value FROM settings WHERE name = ?", name)
        return value

    def set_once(self, name: str, value: str) -> None:
        self._db.rows("INSERT OR IGNORE INTO settings VALUES (?, ?)", name, value)

    def agents(self) -> dict[str, str]:
        """The name of each agent that has a key here, by that key."""
        rows = self._db.rows("SELECT value, name FROM settings WHERE name GLOB 'agent_key:*' ORDER BY name")
        return {key: name.removeprefix("agent_key:") for key, name in rows}

    def trusted_hash(self, path: str) -> str | None:
        digest: str | None = self._db.one("SELECT sha256 FROM trusted_files WHERE path = ?", os.fsencode(path))
        return digest

    def trust(self, path: str, digest: str) -> None:
        self._db.rows("INSERT OR REPLACE INTO trusted_files VALUES (?, ?)", os.fsencode(path), digest)

    def distrust(self, path: str) -> None:
        self._db.rows("DELETE FROM trusted_files WHERE path = ?", os.fsencode(path))

    def grant_in(self, path: str) -> str | None:
        """Which grant a file held when it was last written or run under."""
        grant_id: str | None = self._db.one("SELECT grant_id FROM grant_files WHERE path = ?", os.fsencode(path))
        return grant_id

    def note_grant_file(self, path: str, grant_id: str) -> None:
        self._db.rows("INSERT OR REPLACE INTO grant_files VALUES (?, ?)", os.fsencode(path), grant_id)

    def note_places(self, workspace: str, writable: Iterable[str]) -> None:
        """Every run calls this before its worker starts."""
        sql = "INSERT INTO writable_paths VALUES (?, ?, ?) ON CONFLICT (path) DO UPDATE SET last = excluded.last"
        with self._db.transaction():
            self._db.rows("INSERT OR IGNORE INTO workspaces VALUES (?)", os.fsencode(workspace))
            for path in writable:
                self._db.rows(sql, os.fsencode(path), now := time.time_ns(), now)

    def delaying_launches(self) -> AbstractContextManager[None]:
        """Hold a transaction, during which no run gets past `note_places`."""
        return self._db.transaction()

    def past(self) -> Past:
        workspaces = frozenset(os.fsdecode(path) for (path,) in self._db.rows("SELECT path FROM workspaces"))
        rows = self._db.rows("SELECT path, first, last FROM writable_paths")
        written = {os.fsdecode(path): (first, last) for path, first, last in rows}
        return Past(workspaces, frozenset(written), written)

    def retention(self) -> "Retention":
        try:
            from chio_sandbox.store.retention import Retention

            return msgspec.json.decode(self.setting("retention") or "{}", type=Retention)
        except msgspec.DecodeError:
            raise StateError(f"{self._db.path}: its bounds on old runs are damaged", "restore the database") from None

    def change_retention(self, **changes: object) -> "Retention":
        with self._db.transaction():
            changed = replace(self.retention(), **changes)
            sql = "INSERT OR REPLACE INTO settings VALUES ('retention', ?)"
            self._db.rows(sql, msgspec.json.encode(changed).decode())
        return changed

    def has_unlisted_removals(self) -> bool:
        """Version 0.1.0 noted only that it had removed some runs."""
        return self.setting("has_pruned") is not None
