"""What the supervisor does alike for either back end: it sends init its orders, and watches the sandbox's cgroup."""

from contextlib import suppress
from typing import Literal

from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.messages import AnyMessage, Signal, StartCommand
from chio_sandbox.linux import cgroup


class InitLine:
    """Its public methods are those of `backend.Confinement`."""

    _channel: Channel
    _cgroup: cgroup.MemoryCgroup | None = None

    @property
    def has_cgroup(self) -> bool:
        return self._cgroup is not None

    def send_signal(self, number: int) -> None:
        with suppress(OSError):  # the channel may be closed already
            self._send(Signal(number))

    def start_command(self, number: int, job: int, caller: int) -> None:
        self._send(StartCommand(number, fds=(job, caller)))

    def signal_command(self, number: int, signal: int) -> None:
        self._send(Signal(signal, number))

    def oom_kill(self) -> Literal["limit", "shortage"] | None:
        if not self._kills.has_killed():
            return None
        return "limit" if self._cgroup and self._cgroup.has_met_its_limit() else "shortage"

    def _limit_memory(self, limit: int | None, *children: int) -> None:
        self._cgroup = cgroup.MemoryCgroup.create(limit, *children) if limit else None
        self._kills = cgroup.OomKills(self._cgroup.hierarchy if self._cgroup else cgroup.own_hierarchy())

    def _send(self, message: AnyMessage) -> None:
        with suppress(ConnectionError):  # init has gone, which its events tell
            self._channel.send(message)
