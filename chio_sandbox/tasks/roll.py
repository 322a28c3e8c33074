"""The one Ray actor of a batch. It outlives a node, so it knows what that node was running."""

from collections.abc import Collection


class Roll:
    def __init__(self) -> None:
        self._reports: dict[str, tuple[str, bytes]] = {}
        self._struck_off: set[str] = set()

    def report(self, key: str, node: str, attempt: bytes) -> bool:
        """Whether the attempt may go on. One that was struck off may only have been cut off, and have come back."""
        self._reports[key] = node, attempt
        return key not in self._struck_off

    def strike_off(self, keys: list[str], but_on: Collection[str] = ()) -> dict[str, bytes | None]:
        """Returns their last reports, with None for those that have not begun. It spares those on some nodes."""
        last = {key: self._reports.get(key, ("", None)) for key in keys}
        struck = {key: attempt for key, (node, attempt) in last.items() if node not in but_on}
        self._struck_off.update(struck)
        return struck
