"""CHIO_LEDGER's URL. It may hold a password, so no message quotes it, not even one about a mistake in it."""

import os
import re
from urllib.parse import unquote

from chio_sandbox.errors import InputError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable

FORM = "write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode any @ / ? & or % in the password"

# Stricter than libpq, which takes the rest of a password with a stray @ or / for a host, and quotes that in its errors.
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d{1,5})?"
_URL = rf"postgres(?:ql)?://(?:[^@/:]*(?::([^@/]*))?@)?({_HOST}(?:,{_HOST})*)(/[^@?\s]*)?(?:\?([^@]*))?"
_NAMING_A_FILE = ("passfile", "sslcert", "sslcrl", "sslcrldir", "sslkey", "sslkeylogfile", "sslrootcert")
_MAX_LENGTH = 4096


class Address:
    def __init__(self, url: str) -> None:
        self.url = url.strip()
        if len(url) > _MAX_LENGTH or not (self.url.isprintable() and (parts := re.fullmatch(_URL, self.url))):
            raise InputError("CHIO_LEDGER is not a PostgreSQL URL", FORM)
        password, hosts, database, query = parts.groups("")
        pairs = (each.partition("=") for each in query.split("&"))
        options = {unquote(name): unquote(value) for name, _, value in pairs}
        hosts = options.get("host") or options.get("hostaddr") or unquote(hosts)
        if any(not host.partition(":")[0] and "hostaddr" not in options for host in hosts.split(",")):
            # libpq might then choose a socket in /tmp, which anyone can make.
            raise InputError("CHIO_LEDGER names no host", f"{FORM}; for a Unix socket, add ?host=DIRECTORY")
        self.name = hosts + database
        self.passwords = {*filter(None, (unquote(password), options.get("password"), options.get("sslpassword")))}
        self.files = [options[name] for name in _NAMING_A_FILE if options.get(name, "") not in ("", "system")]
        self.secret_files = [options[name] for name in ("passfile", "sslkey") if options.get(name)]
        if not all(map(os.path.isabs, self.files)):
            raise InputError("CHIO_LEDGER names a file by a relative path", "give the full path, without ~")
        self.paths = self.files + [re.sub(r":\d+$", "", host) for host in hosts.split(",") if host.startswith("/")]

    def require_unwritable(self, writable: WorkerWritable) -> None:
        """A worker that could replace a certificate or the socket could stand in for the ledger."""
        if path := next((path for path in self.paths if writable.controls(trace(path))), None):
            raise InputError(
                f"CHIO_LEDGER relies on {path}, where a worker can or could write",
                "keep that outside every workspace and -w path",
            )
