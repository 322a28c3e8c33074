"""The last steps of a confined process of ours: it becomes a command, or copies one file for a session's owner."""

import errno
import os
import socket
import stat
from collections.abc import Mapping, Sequence
from typing import NoReturn

from msgspec import msgpack

from chio_sandbox.confine import jobs, streams
from chio_sandbox.confine.launch import HOME, Launch
from chio_sandbox.linux import descriptors, files, process

_JOB = msgpack.Decoder(jobs.Job)
_CHUNK = 1 << 20


def execute(command: Sequence[bytes], variables: Mapping[bytes, bytes]) -> int:
    """Search PATH as a shell does. Returns only on failure, with the most telling errno.

    The process must have a Landlock domain of its own, since its memory holds the caller's environment.
    """
    process.allow_inspection()  # so that what we execute can be read for its receipt
    name, code = command[0], errno.ENOENT
    tops = [b""] if b"/" in name else [(top or b".") + b"/" for top in variables[b"PATH"].split(b":")]
    for candidate in (top + name for top in tops):
        try:
            try:
                if len(tops) > 1:
                    os.stat(candidate)  # a miss costs far less here than in a parked call
                os.execve(candidate, list(command), variables)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                os.execve("/bin/sh", [b"sh", candidate, *command[1:]], variables)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                code = error.errno or code
    return code


def status_for(code: int) -> int:
    """That of a command that `execute` could not start."""
    return 127 if code == errno.ENOENT else 126


def variables_of(launch: Launch) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in launch.variables.items()}


def do_job(launch: Launch, variables: Mapping[bytes, bytes], line: socket.socket) -> NoReturn:
    """Wait for a job and its caller's connection to arrive on `line`, and carry it out."""
    _, (given, connection) = descriptors.receive(line, 1)
    line.close()
    caller, job, own_cwd = (
        socket.socket(fileno=connection),
        _JOB.decode(descriptors.take(given)),
        os.fsencode(launch.cwd),
    )
    try:
        os.chdir(os.path.join(own_cwd, _in_home(job.cwd)))
        theirs, ours = streams.make_ends(job.streams)
    except OSError as error:
        jobs.send(caller, jobs.NotBegun(error.errno or errno.EIO, is_about_cwd=error.filename is not None))
        os._exit(125)
    jobs.send(caller, jobs.Begun(list(ours), own_cwd), *ours.values())
    for number, fd in enumerate(theirs):
        os.dup2(fd, number)
    for fd in {*theirs, *ours.values()}:
        os.close(fd)
    if job.action == "run":
        code = execute(job.words, {**variables, **job.variables})
        jobs.send(caller, jobs.NotExecuted(code))
        os.write(2, b"%b: %b\n" % (job.words[0][:4096], os.strerror(code).encode()))
        os._exit(status_for(code))
    caller.close()
    try:
        if job.action != "enter":
            _transfer(_in_home(job.words[0]), job.action == "write")
    except OSError as error:
        os._exit(error.errno or errno.EIO)
    os._exit(0)


def _in_home(path: bytes) -> bytes:
    return HOME.encode() + path[1:] if path.partition(b"/")[0] == b"~" else path


def _transfer(path: bytes, is_write: bool) -> None:
    flags = (os.O_WRONLY | os.O_CREAT | os.O_TRUNC if is_write else os.O_RDONLY) | os.O_NONBLOCK | os.O_NOCTTY
    try:
        file = os.open(path, flags, 0o666)
    except FileNotFoundError:
        if not (is_write and os.path.dirname(path)):
            raise
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = os.open(path, flags, 0o666)
    if not stat.S_ISREG(mode := os.fstat(file).st_mode):  # a FIFO or a device might never end
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
    if os.readlink(files.by_descriptor(file)).startswith(f"/proc/{os.getpid()}/"):
        raise OSError(errno.EACCES, "a symlink has led to this process, which no worker may inspect")
    source, target = (0, file) if is_write else (file, 1)
    while data := memoryview(os.read(source, _CHUNK)):
        while data:
            data = data[os.write(target, data) :]
    os.close(file)
