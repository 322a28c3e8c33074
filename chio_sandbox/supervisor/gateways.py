"""The processes of a run's HTTP brokers and its launcher, taken together."""

import os
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from chio_sandbox.errors import SandboxError
from chio_sandbox.linux import descriptors
from chio_sandbox.planning import broker_ports, environment
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.resources import writable_under
from chio_sandbox.supervisor.broker_process import BrokerProcess
from chio_sandbox.supervisor.hooks import Hooks
from chio_sandbox.supervisor.session import Authority

if TYPE_CHECKING:
    from chio_sandbox.supervisor.launcher_process import LauncherProcess


class Gateways:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._launcher: LauncherProcess | None = None
        self._processes: list[BrokerProcess] = []

    @property
    def failure(self) -> str | None:
        return next(filter(None, (process.failure for process in self._processes)), None)

    def start(self, plan: Plan) -> None:
        spec, brokers = plan.spec, broker_ports.used_by(plan.spec)
        environ = environment.for_the_host(os.environ, writable_under(spec), spec.certificates)
        environ["CHIO_HOME"] = plan.state_directory
        own, names = self._hooks.programs(plan, environ), [name for each in brokers for name in each.tables(spec)]
        sockets = {}
        try:
            if own or names:
                from chio_sandbox.planning import launcher_tables
                from chio_sandbox.supervisor.launcher_process import LauncherProcess

                tables = {name: getattr(launcher_tables, name)(spec, environ) for name in names}
                self._launcher = LauncherProcess(tables | {"supervisor": own}, environment.for_python(environ))
                self._hooks.on_launcher(self._launcher)
                sockets = self._launcher.sockets
            for broker in brokers:
                to_launcher = {name: sockets[name].detach() for name in broker.tables(spec)}
                self._processes.append(BrokerProcess(broker, plan, environ, to_launcher))
        except OSError as error:
            raise SandboxError(
                f"can't start the run's brokers ({error.strerror})", "check the limits on processes and memory"
            ) from None

    def serve(
        self, listeners: Sequence[tuple[str, int]], authority: Authority, await_freshness: Callable[[], None]
    ) -> None:
        for process in self._processes:
            process.serve(listeners, authority.kernel, authority.commands.first_salt, await_freshness, self._hooks.say)

    def tell(self, news: bytes, fds: Sequence[int] = ()) -> None:
        """It wakes a network broker that has not started yet."""
        with descriptors.holding("news", news) as file:
            for channel in filter(None, (process.news for process in self._processes)):
                socket.send_fds(channel, [b"\0"], [file, *fds])

    def cut(self) -> None:
        """End every stream and tunnel. Any thread may call this, and it does not wait."""
        for process in self._processes:
            process.cut()

    def close_brokers(self) -> None:
        self.cut()
        for process in self._processes:
            process.close()

    def close(self) -> None:
        """It ends all that the launcher started."""
        self.close_brokers()
        if self._launcher:
            self._launcher.close()
