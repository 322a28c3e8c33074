"""Key files. A damaged one is reported and left as it is, never replaced."""

import os
from codecs import BOM_UTF8
from contextlib import suppress

from msgspec import DecodeError, json

from chio_sandbox.errors import StateError
from chio_sandbox.kernel.receipts.signing import Signer
from chio_sandbox.store.logs import sync_dir

KEY_VERSION = 1


def load_or_create(path: str) -> Signer:
    if not os.path.lexists(path):
        _create(path)
    return load(path)


def load(path: str) -> Signer:
    remedy = "restore it from a backup, or set CHIO_HOME to a new directory"
    try:
        with open(path, "rb") as file:
            stored = json.decode(file.read(4096).removeprefix(BOM_UTF8))
        if stored["version"] > KEY_VERSION:
            raise StateError(f"{path}: this key file has version {stored['version']!r}", "upgrade chio-sandbox")
        signer = Signer(bytes.fromhex(stored["seed"]))
        # Any 32 bytes make a key, so only the stored public half can show that a digit has changed.
        if signer.public_key != stored["public_key"] or stored["version"] != KEY_VERSION:
            raise ValueError
    except OSError as error:
        raise StateError(f"{path}: can't read the key ({error.strerror})", remedy) from None
    except (DecodeError, ValueError, KeyError, TypeError, RecursionError):
        raise StateError(f"{path}: the key file is damaged", remedy) from None
    return signer


def _create(path: str) -> None:
    """Create the key file atomically. If several first runs race, one wins and the rest use its key."""
    seed = os.urandom(32)
    stored = {"version": KEY_VERSION, "seed": seed.hex(), "public_key": Signer(seed).public_key}
    draft = f"{path}.{os.urandom(8).hex()}.new"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(json.format(json.encode(stored), indent=0) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(draft, path)
        sync_dir(os.path.dirname(path))  # the database is about to say that this key exists
    except OSError as error:
        raise StateError(f"{path}: can't write a new key ({error.strerror})", "check the disk and CHIO_HOME") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)
