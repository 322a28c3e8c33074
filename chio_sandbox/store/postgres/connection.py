"""The connection to PostgreSQL, in the link's process. No wait on it is unbounded, even if packets vanish.

It keeps nothing between transactions, neither settings nor prepared statements, so a pooler may stand in between.
"""

import os
import re
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from chio_sandbox.errors import BusyError, InputError, LedgerLost, StateError
from chio_sandbox.store.postgres import schema
from chio_sandbox.store.postgres.address import FORM, Address
from chio_sandbox.store.postgres.schema import Statement

_SECONDS_TO_ANSWER = 3
_DEFAULTS = {
    "connect_timeout": _SECONDS_TO_ANSWER,
    "application_name": "chio-sandbox",
    "gssencmode": "disable",  # it would read a ticket from /tmp
    "target_session_attrs": "read-write",  # a standby may not know of a revocation yet
}
# The server ends the transaction of a machine that has gone silent, and so frees the lock that the others wait for.
_SETTINGS = """
SET LOCAL search_path = chio; SET LOCAL lock_timeout = '1s'; SET LOCAL idle_in_transaction_session_timeout = '2s';
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"""
# It fails unless these are the tables that we know. The server must check, since the commit may be in the same message.
_GUARD = "SELECT 1 / count(*) FROM ledger WHERE version = ? AND id = ?"
_TURNED_AWAY = r"password|authentication|does not exist|pg_hba|certificate|permission denied|invalid \w+ value"


class PostgresConnection:
    def __init__(self, address: Address) -> None:
        try:
            self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(address.url) | {"client_encoding": "UTF8"}
        except (psycopg.Error, ValueError):  # its message may quote the password
            raise InputError("CHIO_LEDGER has an option that libpq doesn't know, or a stray %", FORM) from None
        self._name = f"the ledger at {address.name}"
        self._open: psycopg.Connection[Any] | None = None
        self.ledger_id = ""
        self.is_pinned = False  # a run must not go on with another database's counters
        signal.signal(signal.SIGALRM, self._give_up)

    @property
    def is_in_transaction(self) -> bool:
        return self._open is not None and self._open.info.transaction_status != TransactionStatus.IDLE

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None

    def run(self, statements: Sequence[Statement]) -> list[list[Any]]:
        """Each statement's rows, in one round trip. The first is a BEGIN, unless they go on with a transaction."""
        try:
            return self._run(statements)
        except (psycopg.Error, UnicodeError) as error:
            failure = self._explained(error)
            if isinstance(failure, LedgerLost):
                self.close()
            self._roll_back()
            raise failure from None

    def _run(self, statements: Sequence[Statement]) -> list[list[Any]]:
        if not statements[0][0].startswith("BEGIN"):
            if not self.is_in_transaction:
                raise psycopg.OperationalError("the transaction was cut short")
            return self._send(statements)
        self._roll_back()
        self._open = self._open or psycopg.connect(**self._options, autocommit=True, prepare_threshold=None)
        if not self.ledger_id:
            self._identify()
        guard = _GUARD, [schema.VERSION, self.ledger_id]
        try:
            return self._send([statements[0], (_SETTINGS, ()), guard, *statements[1:]])[-len(statements) :]
        except (errors.DivisionByZero, errors.UndefinedTable):
            self._roll_back()
            self._identify()
            raise psycopg.OperationalError("it has just been replaced") from None

    def _identify(self) -> None:
        """Makes the tables, if the database is new to us and has none."""
        begin = [("BEGIN ISOLATION LEVEL READ COMMITTED", ()), (_SETTINGS, ())]
        exists = "SELECT 1 FROM pg_tables WHERE schemaname = 'chio' AND tablename = 'ledger'", ()
        has_tables = self._send([*begin, exists])[-1] or self._send([(schema.LOCK, ["schema"]), exists])[-1]
        if not (has_tables or self.is_pinned):
            has_tables = self._send([(schema.CREATION, ())])
        rows = self._send([("SELECT version, id FROM ledger", ())])[0] if has_tables else []
        self._send([("COMMIT", ())])
        version, ledger_id = rows[0] if rows else (0, "")
        if version > schema.VERSION:
            raise StateError(f"{self._name} was made by a newer chio-sandbox (version {version})", "upgrade this one")
        if version != schema.VERSION or (self.is_pinned and ledger_id != self.ledger_id):
            raise StateError(f"{self._name} was emptied or replaced", "restore it")
        self.ledger_id = ledger_id

    def _send(self, statements: Sequence[Statement]) -> list[list[Any]]:
        assert self._open
        cursor = psycopg.ClientCursor(self._open)
        text = ";".join(cursor.mogrify(sql.replace("?", "%s"), values) for sql, values in statements)
        signal.alarm(_SECONDS_TO_ANSWER)
        try:
            cursor.execute(text)
        finally:
            signal.alarm(0)
        results = [cursor.fetchall() if cursor.description else []]
        while cursor.nextset():
            results.append(cursor.fetchall() if cursor.description else [])
        return results

    def _roll_back(self) -> None:
        try:
            if self.is_in_transaction:
                self._send([("ROLLBACK", ())])
        except psycopg.Error:
            self.close()

    def _give_up(self, *_: object) -> None:
        """Wakes libpq with an end of file. Cancelling the query would need the very network that is in doubt."""
        if self._open:
            with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self._open.fileno())) as copy:
                copy.shutdown(socket.SHUT_RDWR)

    def _explained(self, error: Exception) -> StateError:
        said = str(error).strip().partition("\n")[0].rpartition(" failed: ")[2].removeprefix("FATAL:").strip()
        if isinstance(error, errors.LockNotAvailable | errors.DeadlockDetected):
            return BusyError(f"{self._name} stays locked", "try again; pg_stat_activity shows who has the lock")
        if self._open is None and re.search(_TURNED_AWAY, said):
            return StateError(
                f"{self._name} turned us away ({said})", "check CHIO_LEDGER, and that its database exists"
            )
        if re.search("too many|connection slots", said):
            return LedgerLost(f"{self._name} has no connection to spare", "raise max_connections, or use PgBouncer")
        is_cut = self._open is None or self._open.closed or getattr(error, "sqlstate", None) is None
        if is_cut and isinstance(error, psycopg.OperationalError | psycopg.InternalError):
            return LedgerLost(
                f"{self._name} can't be reached ({said})", "check its server, the network and CHIO_LEDGER"
            )
        return StateError(
            f"{self._name} can't be used ({said})", "check its disk, and its user's rights to the database"
        )
