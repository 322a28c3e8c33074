"""The names that a worker found but made no call on. They have no receipts, yet a narrower grant would hide them."""

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Call
from chio_sandbox.kernel.canonical import Json

_MAX_KEPT = 20_000
_MAX_REPORTED_BYTES = 16 << 10


class Sightings:
    def __init__(self) -> None:
        self._found: set[str] = set()
        self._tested: set[str] = set()
        self._used: set[str] = set()
        self._listed: set[str] = set()

    def found(self, path: str) -> None:
        if len(self._found) < _MAX_KEPT:
            self._found.add(path)

    def tested(self, path: str) -> None:
        """By access(), whose answer depends on the right to read even in a folder that was listed."""
        if len(self._tested) < _MAX_KEPT:
            self._tested.add(path)

    def admitted(self, call: Call) -> None:
        if call.touches and len(self._used) < _MAX_KEPT:
            self._used.add(call.touches[0].path)
            if call.parameters.get("op") == "list":
                self._listed.add(call.touches[0].path)

    def as_notes(self) -> Json:
        """For the exit receipt: those that no receipt implies. Nothing, if there are too many to say."""
        if _MAX_KEPT in (len(self._found), len(self._tested)):
            return {}
        left = {path for path in self._found - self._used if not paths.is_under_any(path, self._listed)}
        left |= self._tested - self._used
        if left:
            holders = {paths.split(path)[0] for path in left | self._used}
            left -= holders.union(*map(paths.ancestors, holders))
        names = sorted(map(paths.to_wire, left))
        return {"looked_up": names} if sum(map(len, names)) <= _MAX_REPORTED_BYTES else {}
