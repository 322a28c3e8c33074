"""A private PostgreSQL server, and a cable to it that a test can cut."""

import contextlib
import glob
import importlib.util
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

from support.project import missing

PASSWORD = "ledger-password-canary"
_NOBODY = 65534  # PostgreSQL won't run as root, and needs a user with a name


class Server:
    """`prefix` is a command that the server's is added to, such as nsenter's. `settings` are postgresql.conf's."""

    def __init__(self, listen="127.0.0.1", prefix=(), **settings):
        self.listen, self._prefix, self.port = listen, list(prefix), None
        self._settings = {"shared_buffers": "16MB", "dynamic_shared_memory_type": "mmap", **settings}
        self._numbers, self._process = itertools.count(), None

    def __enter__(self):
        found = [*glob.glob("/usr/lib/postgresql/*/bin/initdb"), shutil.which("initdb")]
        if not (found[0] and importlib.util.find_spec("psycopg")):
            missing("needs PostgreSQL's programs (apt install postgresql) and psycopg")
        self._programs, self.top = Path(found[0]).parent, Path(tempfile.mkdtemp(prefix="chio-postgres-", dir="/tmp"))
        self._as_owner = []
        if os.geteuid() == 0:
            os.chown(self.top, _NOBODY, _NOBODY)
            self._as_owner = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
        try:
            making = [self._programs / "initdb", "-U", "admin", "-E", "UTF8", "--no-locale", "--no-sync", "data"]
            subprocess.run([*self._as_owner, *making], cwd=self.top, check=True, capture_output=True, timeout=120)
            (self.top / "data/pg_hba.conf").write_text("local all all trust\nhost all all all scram-sha-256\n")
            self.start()
            self.sql(f"CREATE ROLE chio LOGIN PASSWORD '{PASSWORD}'")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.top)

    def start(self):
        import psycopg

        deadline, is_first = time.monotonic() + 120, self.port is None
        while time.monotonic() < deadline:
            if self._process is None or self._process.poll() is not None:  # its port may have been taken meanwhile
                self.port = _free_port() if is_first else self.port
                where = ["-D", "data", "-h", self.listen, "-p", str(self.port), "-k", self.top]
                settings = [f"--{name}={value}" for name, value in self._settings.items()]
                command = [*self._prefix, *self._as_owner, self._programs / "postgres", *where, *settings]
                with open(self.top / "log", "ab") as log:
                    self._process = subprocess.Popen(command, cwd=self.top, stdout=log, stderr=log)
            with contextlib.suppress(psycopg.OperationalError):
                self.sql("SELECT 1")
                return
            time.sleep(0.05)
        raise TimeoutError((self.top / "log").read_text())

    def stop(self):
        """As in a crash: with no checkpoint, and no word to its clients."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(120)
        self._process = None

    def restart(self):
        self.stop()
        self.start()

    def new_database(self):
        """Its URL, for a user who owns it and has no other rights."""
        name = f"ledger{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} OWNER chio")
        return f"postgresql://chio:{PASSWORD}@{self.listen}:{self.port}/{name}"

    def sql(self, statement, url="/postgres"):
        """The rows of a statement that the administrator runs in the database of `url`."""
        import psycopg

        where = {"host": str(self.top), "port": self.port, "user": "admin", "dbname": urlsplit(url).path[1:]}
        with psycopg.connect(**where, autocommit=True, options="-c search_path=chio") as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []


class Cable:
    """A relay to the server of `url`. Clients use `self.url`, and `sent` has each message that they sent."""

    def __init__(self, url):
        parts = urlsplit(url)
        self._server, self._listener = (parts.hostname, parts.port), socket.create_server(("127.0.0.1", 0))
        here = f"@127.0.0.1:{self._listener.getsockname()[1]}/"
        self.url = url.replace(f"@{parts.hostname}:{parts.port}/", here) + "?sslmode=disable"
        self.sent, self._sockets = [], [self._listener]
        self._is_cut, self._trap = False, None
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def cut(self):
        """From now on everything vanishes, in both directions, and neither end is told."""
        self._is_cut = True

    def mend(self):
        """For new connections. One that has lost something stays silent."""
        self._is_cut = False

    def break_at(self, text, delivered):
        """The next message with `text` gets no answer but a closed connection, whether or not it is `delivered`."""
        self._trap = text, delivered

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, state = self._listener.accept()[0], set()
                self._sockets.append(client)
                try:
                    self._sockets.append(server := socket.create_connection(self._server))
                except OSError:
                    client.close()
                    continue
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._carry, args=(*ends, state), daemon=True).start()

    def _carry(self, source, sink, is_from_client, state):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_from_client:
                    self.sent.append(data)
                    if self._trap and self._trap[0] in data:
                        delivered, self._trap = self._trap[1], None
                        state.add("broken")
                        if not delivered:
                            break
                elif "broken" in state:
                    break
                if self._is_cut:
                    state.add("silent")
                if "silent" not in state:
                    sink.sendall(data)
        if "silent" not in state and not self._is_cut:
            for end in (source, sink):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
