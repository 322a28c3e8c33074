"""The filter on its own, in a process that is otherwise unconfined."""

import json
import subprocess
import sys

from chio_sandbox.confine import diagnosis
from chio_sandbox.linux import seccomp, syscall_policy

TRIALS = """
import errno, json, socket, threading
from chio_sandbox.linux import libc, notifications, process, seccomp

def outcome(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "done"

trials = {
    "clone3": lambda: libc.syscall(435, None, 0),
    "user namespace": lambda: process.unshare(process.NEW_USER),
    "listener": lambda: libc.syscall(seccomp.library().seccomp_syscall_resolve_name(b"seccomp"), 1, 8, None),
    "thread": lambda: threading.Thread().start(),
    "inet": lambda: socket.socket(socket.AF_INET).close(),
    "packet": lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW).close(),
}
unfiltered = outcome(trials["clone3"])
listener = seccomp.install()

def refuse():
    while call := notifications.receive(listener):
        notifications.answer(listener, call.id, errno.EPERM)

threading.Thread(target=refuse, daemon=True).start()
print(json.dumps({"unfiltered clone3": unfiltered, **{name: outcome(trial) for name, trial in trials.items()}}))
"""


def test_refusals_have_the_errors_that_programs_expect():
    result = subprocess.run([sys.executable, "-c", TRIALS], capture_output=True, text=True, check=True, timeout=120)
    assert json.loads(result.stdout) == {
        "unfiltered clone3": "ENOSYS" if diagnosis.has_filter() else "EINVAL",
        "clone3": "ENOSYS",
        "user namespace": "EPERM",
        "listener": "EPERM",
        "thread": "done",
        "inet": "done",
        "packet": "EAFNOSUPPORT",
    }


def test_every_listed_call_is_spelled_right():
    # libseccomp gives -1 for a name that no architecture has, and the filter would skip it in silence.
    names = (*syscall_policy.ALLOWED, *syscall_policy.FORBIDDEN)
    assert [name for name in names if seccomp.library().seccomp_syscall_resolve_name(name.encode()) == -1] == []
    assert len(set(names)) == len(names)
