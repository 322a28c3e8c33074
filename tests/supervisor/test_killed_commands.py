import signal
import socket
from unittest import mock

import pytest

from chio_sandbox.confine import jobs
from chio_sandbox.errors import SandboxError
from chio_sandbox.linux import descriptors
from chio_sandbox.supervisor.joining import Joining


@pytest.mark.parametrize("timeout", [0.0, None])
def test_a_command_that_outlives_its_kill_fails_the_run(timeout):
    """The sandbox is a stand-in that never reports an end, since a real one would leave such a process behind."""
    sandbox, loop = mock.Mock(), mock.Mock()
    joining = Joining(sandbox, mock.Mock(), loop)
    caller, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with caller, connection, descriptors.holding("job", b"") as job:
        jobs.send(caller, jobs.Join(timeout), job)
        joining.take(connection)
        if timeout is None:
            for _ in range(1000):
                joining.tick()
            jobs.send(caller, jobs.SendSignal(signal.SIGKILL.value))
            loop.also_read.call_args.args[1]()

        with pytest.raises(SandboxError, match="outlived its kill"):
            for _ in range(1000):
                joining.tick()

    sandbox.signal_command.assert_called_once_with(0, signal.SIGKILL)
