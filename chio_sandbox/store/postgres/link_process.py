"""The link: a process that alone has libpq and a way to the ledger, since a confined supervisor can make no socket.

It runs its owner's statements, and holds a connection only while it has work. Among the links of a machine's runs, one
also asks for changes and renews the leases, for all. If it stops, another takes over.
"""

import json
import os
import select
import socket
from contextlib import suppress
from typing import Any

from chio_sandbox.errors import ChioError, InputError
from chio_sandbox.linux import landlock, process
from chio_sandbox.store.logs import LogLocks
from chio_sandbox.store.postgres import pulse, schema
from chio_sandbox.store.postgres.address import Address
from chio_sandbox.store.state_dir import StateDir

_TICK_SECONDS = 0.1
_SECONDS_BETWEEN_PULSES, _SECONDS_TO_TAKE_OVER = 0.2, 0.5
_SECONDS_BETWEEN_RENEWALS = 3
_IDLE_SECONDS = 2
_CHANGES = "SELECT number, subject FROM changes ORDER BY number DESC LIMIT 32"


class _Link:
    def __init__(self, url: str, state: str) -> None:
        try:
            from chio_sandbox.store.postgres.connection import PostgresConnection
        except ImportError:
            raise InputError(
                "CHIO_LEDGER needs psycopg, which is not installed", "install chio-sandbox[postgres]"
            ) from None
        self._connection = PostgresConnection(Address(url))
        self._directory = directory = StateDir(state)
        self._site, self._name = pulse.site_of(directory), os.urandom(8).hex()
        self._pulses = f"{directory.path}/pulses"
        self._pulse_file = ""
        self._used_at = self._renew_at = self._retry_at = 0.0
        with suppress(OSError):  # a full disk must not stop a revocation
            os.mkdir(self._pulses, 0o700)
        if landlock.version():  # chioctl also serves a machine that runs no sandbox
            process.forbid_new_privileges()
            landlock.restrict_writing(filter(os.path.isdir, [self._pulses]))

    def answer(self, deed: str, detail: Any) -> Any:
        connection = self._connection
        self._used_at = pulse.now()
        if deed == "run":
            return connection.run(detail)
        self._pulse_file, connection.is_pinned = "", False  # which is all that "open" and "rest" need
        if deed == "follow":
            connection.run([("BEGIN", ()), ("COMMIT", ())])
            self._pulse_file, connection.is_pinned = f"{self._pulses}/{connection.ledger_id}-{self._site}", True
            self._beat()
        return self._pulse_file

    def tick(self) -> None:
        if pulse.now() - self._used_at > _IDLE_SECONDS:
            self._connection.close()
        if self._pulse_file and not self._connection.is_in_transaction and pulse.now() >= self._retry_at:
            self._retry_at = pulse.now() + _TICK_SECONDS / 2
            last = pulse.read(self._pulse_file)
            due = _SECONDS_BETWEEN_PULSES if last and last.writer == self._name else _SECONDS_TO_TAKE_OVER
            if last is None or pulse.now() - last.asked_at >= due:
                try:
                    self._beat()
                except (ChioError, OSError):  # the runs notice that the pulse grows old
                    self._retry_at = pulse.now() + _SECONDS_TO_TAKE_OVER

    def _beat(self) -> None:
        asked_at = self._used_at = pulse.now()
        _, changes, _ = self._connection.run([("BEGIN", ()), (_CHANGES, ()), ("COMMIT", ())])
        pulse.write(self._pulse_file, pulse.Pulse(asked_at, changes, self._name))
        if asked_at >= self._renew_at:
            self._renew_at = asked_at + _SECONDS_BETWEEN_RENEWALS
            with suppress(ChioError):
                self._renew_leases()

    def _renew_leases(self) -> None:
        run, is_live = self._connection.run, LogLocks(self._directory).is_live
        _, rows, _ = run([("BEGIN", ()), ("SELECT run FROM leases WHERE site = ?", [self._site]), ("COMMIT", ())])
        if runs := {name: is_live(name) for (name,) in rows}:
            live, ended = ([name for name in runs if runs[name] == state] for state in (True, False))
            renewing = f"UPDATE leases SET until = {schema.LEASE_END} WHERE run = ANY(?)", [live]
            ending = "UPDATE leases SET until = NULL, site = NULL WHERE run = ANY(?)", [ended]
            run([("BEGIN ISOLATION LEVEL READ COMMITTED", ()), renewing, ending, ("COMMIT", ())])


def main() -> None:
    """Each line is a request, and the first has the URL. None is sent until the last has its answer."""
    process.forbid_inspection()
    owner = socket.socket(fileno=0)
    with suppress(ConnectionError), owner.makefile("rb") as requests:
        link = None
        while True:
            if select.select([owner], [], [], _TICK_SECONDS)[0]:
                if not (request := requests.readline()):
                    return
                try:
                    deed, detail = json.loads(request)
                    link = link or _Link(*detail)
                    answer = {"result": link.answer(deed, detail)}
                except ChioError as error:
                    answer = {"error": [error.code, error.cause, error.remedy]}
                except OSError as error:
                    answer = {"error": ["state", f"{error.filename}: {error.strerror}", "check the free disk space"]}
                owner.sendall(json.dumps(answer).encode() + b"\n")
            if link:
                link.tick()
