"""Which of the files that steer a later run were put there by a worker. An entry only ever takes trust away."""

import os
from hashlib import sha256


class WorkerMade:
    """One empty file for each, so that an entry needs no lock and is there before the change that it tells of."""

    def __init__(self, state_folder: str) -> None:
        self._folder = f"{state_folder}/worker-made"

    def note(self, host_path: str, content: bytes = b"") -> None:
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        os.close(os.open(self._entry(host_path, content), os.O_WRONLY | os.O_CREAT, 0o600))

    def has(self, host_path: str, content: bytes = b"") -> bool:
        return os.path.lexists(self._entry(host_path, content))

    def is_empty(self) -> bool:
        return not os.path.lexists(self._folder)

    def _entry(self, host_path: str, content: bytes) -> str:
        return f"{self._folder}/" + sha256(os.fsencode(host_path) + b"\0" + content).hexdigest()
