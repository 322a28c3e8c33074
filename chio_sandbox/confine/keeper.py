"""A keeper: a process of ours, confined as a worker is, that does the jobs of a run's callers, one at a time.

To fork Python costs ten times what a short command does, so a keeper starts commands with `posix_spawn`. It has a
Landlock domain of its own, which keeps other commands out of its command's memory and descriptors. It takes another job
only if the last has left no process in that domain. A worker can kill it, which harms no command, but can't inspect it.
"""

import errno
import os
import resource
import socket
import stat
import struct
from contextlib import suppress

from msgspec import Struct, msgpack

from chio_sandbox.confine import executing, jobs, streams
from chio_sandbox.confine.launch import HOME, Launch
from chio_sandbox.linux import callers, descriptors, orphans, process
from chio_sandbox.linux.syscall_policy import TAG_LIMIT

REPORT = struct.Struct("ii")  # the keeper's pid, and its job's status or FREE
FREE = 256
MAX_ANNOUNCEMENT = 1 << 16
_MAX_SPAWNED_BYTES = MAX_ANNOUNCEMENT // 2
_CHUNK = 1 << 20
_LIMITS = [each for each in range(resource.RLIMIT_RTTIME + 1) if each != TAG_LIMIT]
_JOB = msgpack.Decoder(jobs.Job)


class Announcement(Struct, frozen=True):
    """What a keeper is about to start, for the receipt. Its child shares its memory, which not even init may read."""

    path: bytes
    file: bytes
    cwd: bytes
    words: list[bytes]


class Keeper:
    def __init__(self, launch: Launch, line: socket.socket, reports: int, may_spawn: bool) -> None:
        self._line, self._reports, self._may_spawn = line, reports, may_spawn
        self._cwd, self._variables = os.fsencode(launch.cwd), executing.variables_of(launch)

    def serve(self) -> None:
        os.setsid()  # so that its process groups hold no other command's processes
        process.close_all_but(0, 1, 2, self._line.fileno(), self._reports)
        orphans.adopt_orphans()
        at_birth = _heritage()
        while fds := descriptors.receive(self._line, 1)[1]:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fds[1]) as caller:
                status = self._do(_JOB.decode(descriptors.take(fds[0])), caller)
            os.write(self._reports, REPORT.pack(os.getpid(), status))
            if orphans.reap() or _heritage() != at_birth:
                return
            os.write(self._reports, REPORT.pack(os.getpid(), FREE))

    def _do(self, job: jobs.Job, caller: socket.socket) -> int:
        try:
            _enter(os.path.join(self._cwd, _in_home(job.cwd)) if job.cwd else self._cwd)
            theirs, ours = streams.make_ends(job.streams)
        except OSError as error:
            _tell(caller, jobs.NotBegun(error.errno or errno.EIO, is_about_cwd=error.filename is not None))
            return 125
        _tell(caller, jobs.Begun(list(ours), self._cwd), *ours.values())
        for fd in ours.values():
            os.close(fd)
        try:
            if job.action == "run":
                command = self._start(job, theirs, caller)
            elif job.action != "enter":
                _transfer(_in_home(job.words[0]), job.action == "write", theirs)
        except OSError as error:
            code = error.errno or errno.EIO
            return _not_executed(job, code, theirs[2], caller) if job.action == "run" else code
        finally:
            for fd in set(theirs):
                os.close(fd)
        return _status_of(command) if job.action == "run" else 0

    def _start(self, job: jobs.Job, ends: list[int], caller: socket.socket) -> int:
        def spawn(path: bytes, words: list[bytes], variables: executing.Variables) -> int:
            file = cwd = b""
            with suppress(callers.Unknowable):
                file = callers.program_name(os.open(path, os.O_PATH))
            with suppress(OSError):
                cwd = os.readlink(b"/proc/self/cwd")
            self._line.send(msgpack.encode(Announcement(path, file, cwd, words)))
            moves = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(ends)]
            return os.posix_spawn(path, words, variables, file_actions=moves, setpgroup=0)  # noqa: TID251

        variables = self._variables | job.variables
        if self._may_spawn and not job.streams.modes and sum(len(word) + 3 for word in job.words) < _MAX_SPAWNED_BYTES:
            command = executing.search(job.words, variables, spawn)
            if job.tells_of_start:
                _tell(caller, jobs.Executed(0))
            return command
        # We become the command: a terminal is ours alone, or its words can't be announced.
        for number, fd in enumerate(ends):
            os.dup2(fd, number)
        orphans.adopt_orphans(False)
        _tell(caller, jobs.Executed(0))
        os._exit(_not_executed(job, executing.become(job.words, variables), 2, caller))


def _heritage() -> list[object]:
    """What a worker can change in us, and every later command would inherit."""
    scheduling = os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0), os.sched_getaffinity(0)
    return [*scheduling, *map(resource.getrlimit, _LIMITS)]


def _status_of(command: int) -> int:
    """It stays unreaped until it is reported, so that init gets its status if we are killed first."""
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and ended.si_pid != command:
        os.waitpid(ended.si_pid, 0)
    assert ended
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _tell(caller: socket.socket, message: jobs.Said, *fds: int) -> None:
    with suppress(ConnectionError):  # it has hung up, so the job is about to be ended
        jobs.send(caller, message, *fds)


def _not_executed(job: jobs.Job, code: int, stderr: int, caller: socket.socket) -> int:
    os.write(stderr, b"%b: %b\n" % (job.words[0][:2048], os.strerror(code).encode()))
    _tell(caller, jobs.Executed(code))
    return executing.status_for(code)


def _enter(directory: bytes) -> None:
    """chdir always waits for the file broker, so it is left out where it would change nothing."""
    with suppress(OSError):
        if os.stat(directory) and os.getcwdb() == directory:
            return
    os.chdir(directory)


def _in_home(path: bytes) -> bytes:
    return HOME.encode() + path[1:] if path.partition(b"/")[0] == b"~" else path


def _transfer(path: bytes, is_write: bool, ends: list[int]) -> None:
    flags = (os.O_WRONLY | os.O_CREAT | os.O_TRUNC if is_write else os.O_RDONLY) | os.O_NONBLOCK | os.O_NOCTTY
    try:
        file = os.open(path, flags, 0o666)
    except FileNotFoundError:
        if not (is_write and os.path.dirname(path)):
            raise
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = os.open(path, flags, 0o666)
    try:
        if not stat.S_ISREG(mode := os.fstat(file).st_mode):  # a FIFO or a device might never end
            raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
        with suppress(callers.Unknowable):
            if callers.name_of(file).startswith(b"/proc/%d/" % os.getpid()):
                raise OSError(errno.EACCES, "a symlink has led to this process, which no worker may inspect")
        source, target = (ends[0], file) if is_write else (file, ends[1])
        while data := memoryview(os.read(source, _CHUNK)):
            while data:
                data = data[os.write(target, data) :]
    finally:
        os.close(file)
