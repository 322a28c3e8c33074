"""Grants, revocations, accounts and consents."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from chio_sandbox.errors import StateError
from chio_sandbox.kernel.accounts import Account
from chio_sandbox.kernel.receipts.canonical import Json, canonical
from chio_sandbox.store.interfaces import GrantRecord, GrantStore
from chio_sandbox.store.sqlite.database import Database, Sql
from chio_sandbox.store.sqlite.deferred_writes import DeferredWrites

_MARK_BYTES = 8

Rows = Callable[..., list[Any]]


class SqliteRegistry(GrantStore):
    """Whoever narrows a live run's authority then rewrites a mark in a small file, which every call reads.

    That costs a tenth of a query. A run also reads the tables twenty times a second, in case the writer died first.
    """

    def __init__(self, database: Database, deferred: DeferredWrites, marks: str) -> None:
        self._db, self._deferred = database, deferred
        try:
            self._marks = os.open(marks, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StateError(f"{marks}: can't be opened ({error.strerror})", "check its permissions") from None
        self._mark = b""
        self._supposed: dict[str, Json] = {}

    def close(self) -> None:
        fd, self._marks = self._marks, -1
        if fd >= 0:
            os.close(fd)

    def has_changed(self) -> bool:
        earlier, self._mark = self._mark, os.pread(self._marks, _MARK_BYTES, 0)
        return earlier != self._mark

    def token(self, grant_id: str) -> Json | None:
        record = self.grant(grant_id)
        return record.token if record else self._supposed.get(grant_id)

    def suppose(self, token: Json) -> None:
        self._supposed[token["id"]] = token

    def grant(self, grant_id: str) -> GrantRecord | None:
        return next(iter(self._grants("id = ?", grant_id)), None)

    def grants(self) -> list[GrantRecord]:
        return self._grants("TRUE")

    def children(self, parent_id: str) -> list[GrantRecord]:
        return self._grants("parent = ?", parent_id)

    def grant_ids(self, by_people: bool = False, only_local: bool = False) -> list[str]:
        only = "run IS NULL AND id NOT IN (SELECT grant_id FROM runs WHERE parent IS NOT NULL)" if by_people else "1"
        return [grant_id for (grant_id,) in self._db.rows(f"SELECT id FROM grants WHERE {only} ORDER BY rowid")]

    def register(self, token: Json, run: str | None = None) -> None:
        add_grant(self._db, token, run)

    def register_child(self, root_id: str, issue: Callable[[], Json], run: str | None = None) -> Json:
        with self._db.transaction():
            self.register(child := issue(), run)
        return child

    def revoke(self, grant_id: str, by: str, now: int) -> None:
        self._deferred.write("revoked", grant_id, now, by)
        self.announce()

    def revoked(self, grant_ids: Collection[str]) -> str | None:
        if noted := next((each for each in self._deferred.notes("revoked") if each in grant_ids), None):
            return noted
        return revoked_among(self._db.rows, grant_ids)

    def account(self, public_key: str) -> Account | None:
        return account_of(self._db.rows, public_key)

    def change_account(
        self, public_key: str, name: str, changes: Mapping[str, Any], more_hosts: Collection[str] = ()
    ) -> None:
        with self._announced():
            changed = replace(self.account(public_key) or Account(name), name=name, **changes)
            if changed.hosts is not None:
                changed = replace(changed, hosts=tuple(dict.fromkeys((*changed.hosts, *more_hosts))))
            put_account(self._db, public_key, changed)

    def consents_to(self, public_key: str) -> list[Json]:
        rows = self._db.rows("SELECT consent FROM consents WHERE agent = ? AND withdrawn_at IS NULL", public_key)
        return [self._db.parsed(text) for (text,) in rows]

    def consents(self) -> list[tuple[Json, int | None]]:
        rows = self._db.rows("SELECT consent, withdrawn_at FROM consents ORDER BY rowid")
        return [(self._db.parsed(text), withdrawn_at) for text, withdrawn_at in rows]

    def add_consent(self, consent: Json) -> None:
        body = consent["body"]
        sql = "INSERT OR IGNORE INTO consents VALUES (?, ?, ?, NULL)"
        with self._announced():
            self._db.rows(sql, body["id"], body["agent"], canonical(consent).decode())

    def withdraw_consent(self, consent_id: str, now: int) -> None:
        with self._announced():
            self._db.rows("UPDATE consents SET withdrawn_at = ? WHERE id = ? AND withdrawn_at IS NULL", now, consent_id)

    def _grants(self, condition: str, *values: object) -> list[GrantRecord]:
        return grants_where(self._db, condition, values, self._deferred.notes("revoked"))

    @contextmanager
    def _announced(self) -> Iterator[None]:
        with self._db.transaction(durably=True):
            yield
        self.announce()

    def announce(self) -> None:
        """Rewrite the mark only after the commit. Otherwise a run could see it, read too early and miss the change."""
        with suppress(OSError):  # a full disk must not undo a revocation; runs find it at their next look
            os.pwrite(self._marks, os.urandom(_MARK_BYTES), 0)


def add_grant(database: Sql, token: Json, run: str | None, on_conflict: str = "") -> None:
    links = token.get("delegation_chain")
    database.write(
        f"INSERT INTO grants (id, token, parent, share, expires_at, run) VALUES (?, ?, ?, ?, ?, ?) {on_conflict}",
        token["id"],
        canonical(token).decode(),
        links[-1]["capability_id"] if links else None,
        token.get("budget_share_bps"),
        token["expires_at"],
        run,
    )


def grants_where(
    database: Sql, condition: str, values: Collection[object], noted: Mapping[str, list[Any]]
) -> list[GrantRecord]:
    sql = f"SELECT id, token, revoked_at, revoked_by FROM grants WHERE {condition} ORDER BY rowid"
    rows = database.rows(sql, *values)
    return [GrantRecord(database.parsed(token), *noted.get(grant_id, rest)) for grant_id, token, *rest in rows]


def revoked_among(rows: Rows, grant_ids: Collection[str]) -> str | None:
    sql = f"SELECT id FROM grants WHERE revoked_at IS NOT NULL AND id IN ({', '.join('?' * len(grant_ids))})"
    return next((grant_id for (grant_id,) in rows(sql, *grant_ids)), None)


def account_of(rows: Rows, public_key: str) -> Account | None:
    sql = "SELECT name, role, hosts, profile FROM accounts WHERE public_key = ?"
    for name, role, hosts, profile in rows(sql, public_key):
        import json  # most agents have no account, and msgspec would refuse a path that is not UTF-8

        return Account(name, role, None if hosts is None else tuple(json.loads(hosts)), profile)
    return None


def put_account(database: Sql, public_key: str, account: Account) -> None:
    import json

    hosts = None if account.hosts is None else json.dumps(account.hosts)
    database.write("DELETE FROM accounts WHERE public_key = ?", public_key)
    sql = "INSERT INTO accounts VALUES (?, ?, ?, ?, ?)"
    database.write(sql, public_key, account.name, account.role, hosts, account.profile)
