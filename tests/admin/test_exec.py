import os
import signal
import termios
from subprocess import PIPE

import pytest

from support.project import BIN

WORKER = "open('/tmp/shared', 'w').write('from the worker\\n'); print('ready'); input()"


@pytest.fixture
def live(each_user):
    each_user.write(".env", "TOKEN=CANARY")
    with each_user.start_python(WORKER) as run:
        assert run.stdout.readline() == "ready\n"
        yield run
        run.kill()


def test_a_command_joins_a_plain_run_and_ends_with_it(each_user, live):
    joined = each_user.ctl("exec", "last", "--", "sh", "-c", "cat /tmp/shared - .env; yes >&2 & exit 7", input="in\n")
    assert (joined.stdout, joined.returncode) == ("from the worker\nin\n", 7)

    with each_user.start(BIN / "chioctl", "exec", "last", "--", "sh", "-c", "echo; exec sleep 9000") as waiting:
        waiting.stdout.readline()
        assert ".env" in live.communicate("\n")[1]
        assert (waiting.wait(), "has ended" in waiting.stderr.read()) == (125, True)


@pytest.mark.thorough
def test_it_gets_a_terminal_and_the_callers_signals(each_user, live):
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (31, 97))
    modes, script = termios.tcgetattr(slave), 'stty size </dev/tty; read -r line; echo "got $line"; exec sleep 9000'
    command = BIN / "chioctl", "exec", "last", "--", "sh", "-c", script

    def expect(text):
        shown = b""
        while text not in shown:
            shown += os.read(master, 1000)

    with each_user.start(*command, stdin=slave, stdout=slave, stderr=slave) as joined:
        expect(b"31 97")
        os.write(master, b"keys\r")
        expect(b"got keys")
        os.write(master, b"\x03")
    assert (joined.returncode, termios.tcgetattr(slave)) == (128 + signal.SIGINT, modes)
    os.close(master), os.close(slave)

    with each_user.start(BIN / "chioctl", "exec", "last", "--", "cat", stdin=PIPE, bufsize=1) as cat:
        print(file=cat.stdin)
        cat.stdout.readline()
        cat.terminate()
        assert (cat.wait(), live.poll()) == (128 + signal.SIGTERM, None)


def test_without_a_live_run_it_says_so(project):
    result = project.ctl("exec", "last", "--", "true")

    assert (result.returncode, "no run is live" in result.stderr) == (125, True)
