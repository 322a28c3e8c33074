"""The seccomp back end's dispatcher, from inside a real sandbox: starting programs, naming processes, and waiting."""

import os
import shutil
import struct
import subprocess
import time
from types import SimpleNamespace

import pytest

from chio_sandbox.confine.seccomp.dispatcher import Dispatcher
from chio_sandbox.confine.seccomp.neighbours import Neighbours
from support import puppet
from support.project import HAS_NAMESPACES, needs_own_processes, ok

SECCOMP = ("--backend", "seccomp")

STARTS = r"""
import errno, json, os, shutil, subprocess

def write(path, content, mode=0o755):
    with open(path, "wb") as file:
        file.write(content)
    os.chmod(path, mode)
    return path

def outcome(start):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.dup2(writer, 1)
        try:
            start()
        except OSError as error:
            os.write(1, errno.errorcode[error.errno].encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as said:
        return said.read(), os.waitpid(child, 0)[1]

def by_path(path, *words):
    return outcome(lambda: os.execv(path, words or ["first", "second"]))

def by_descriptor(fd, is_inherited=True):
    os.set_inheritable(fd := os.dup2(fd, 90), is_inherited)
    return outcome(lambda: os.execve(fd, ["first", "second"], {}))

with open(shutil.which("echo"), "rb") as file:
    echo = file.read()
said = {}
for top in (".", "/tmp/starts-" + os.environ["MARK"]):
    os.makedirs(top, exist_ok=True)
    os.chdir(top)
    lines = [
        b"#!./echo\n", b"#!./echo", b"#! \t./echo  one  two \t\nrest", b"#!./echo one\r\n", b"#!./echo\r\n",
        b"#!./echo one\0two\n", b"#!./echo\0 one\n", b"#!./echo " + b"x" * 300, b"#!" + b"/" * 300, b"#!\n", b"#! \n",
        b"#!./absent\n", b"#!.\n", b"#!./plain\n", b"#!./script\n", b"", b"echo text\n", echo[:70],
    ]
    write("echo", echo), write("plain", echo, 0o644), os.mkdir("directory"), os.symlink("echo", "link")
    here = {repr(line[:30]): by_path(write("./script", line)) for line in lines}
    for depth in range(6):
        here[depth] = by_path(write(f"./{depth}", b"#!./%d %d\n" % (depth - 1, depth) if depth else b"#!./echo\n"))
    for path in ("./echo", "./link", "directory/../echo", "./plain", "directory", "./absent", "echo/", "", top + "/0"):
        here[path] = by_path(path)
    here["descriptor"] = by_descriptor(os.open("echo", os.O_RDONLY))
    here["script's descriptor"] = by_descriptor(os.open("0", os.O_RDONLY))
    here["script's closing descriptor"] = by_descriptor(os.open("0", os.O_RDONLY), False)
    here["through /proc"] = by_path("/proc/self/fd/%d" % os.open("echo", os.O_RDONLY))
    here["name"] = by_path(write("./named", b"#!/bin/sh\ncat /proc/$$/comm; true"))
    with open("echo", "ab"):
        here["busy"] = by_path("./echo")
    here["long word"] = by_path("./0", "first", "x" * 200_000)
    removed = os.open("echo", os.O_RDONLY)
    os.unlink("echo")
    here["removed"] = by_descriptor(removed)
    said[top[:4]] = here
shutil.rmtree(top)
print(json.dumps(said, indent=0))
"""


def test_programs_start_and_fail_as_they_do_natively(each_user):
    mark = f"MARK={each_user.top.name}"
    confined = ok(each_user.python(STARTS, *SECCOMP, "--env", mark)).stdout
    shutil.rmtree(each_user.workspace)
    each_user.workspace.mkdir()
    native = ok(each_user.native("env", mark, "python", "-c", STARTS)).stdout
    assert '"one  two ./script second\\n"' in native
    assert confined.splitlines() == native.splitlines()


def test_a_start_that_only_this_back_end_refuses_is_explained(project):
    with open(shutil.which("true"), "rb") as file:
        program = file.read()
    start, count = struct.unpack_from("<32xQ16xH", program)
    headers = (struct.unpack_from("<I4xQ16xQ", program, start + 56 * number) for number in range(count))
    offset, size = next(header[1:] for header in headers if header[0] == 3)
    project.write("odd", program[:offset] + b"/tmp/chio-ld".ljust(size, b"\0") + program[offset + size :], 0o755)
    result = project.sh(f"cp {program[offset : offset + size - 1].decode()} /tmp/chio-ld; ./odd", *SECCOMP)
    assert result.returncode == 127
    assert "its loader /tmp/chio-ld is elsewhere on the host" in result.stderr


def test_a_listed_script_cannot_be_led_to_another_interpreter(project):
    tools = project.home / ".tool"
    script = project.write(tools / "bin/script", f"#!{tools}/bin/interpreter\necho shell\n", mode=0o755)
    (tools / "bin/interpreter").symlink_to(shutil.which("true"))
    listing = '[profiles.few]\ntools = ["fs.*"]\nprograms = ["python3", "script", "true"]'
    project.write("../home/.config/chio/config.toml", listing)
    with puppet.confined(project, *SECCOMP, "--profile", "few", "--runtime", tools) as worker:
        assert worker(f"subprocess.check_output('{script}')") == b""
        assert worker(f"open('{script}', 'w')") == "EROFS"
        worker.do(f"os.remove('{tools}/bin/interpreter'); os.symlink('/bin/sh', '{tools}/bin/interpreter')")
        assert worker(f"subprocess.check_output('{script}')") == "EACCES"


@pytest.fixture
def stranger():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as process:
        yield process


def test_a_worker_names_its_own_processes_and_no_others(project, stranger):
    needs_own_processes("seccomp")
    with puppet.confined(project, *SECCOMP) as worker:
        # Signal 0 does nothing. Only once it is seen to stay inside is a real one sent to many.
        assert worker("os.kill(-1, 0)") == "ESRCH"
        assert worker(f"os.kill({stranger.pid}, 0)") == worker(f"os.killpg({stranger.pid}, 0)") == "ESRCH"
        worker.do("import ctypes, select; libc = ctypes.CDLL(None); sets = ctypes.create_string_buffer(b'x' * 24, 24)")
        worker.do("def capget(pid): return libc.capget(struct.pack('Ii', 0x20080522, pid), sets)")
        assert worker(f"capget({stranger.pid}), capget(os.getpid()), sets.raw") == (-1, 0, bytes(24))
        assert worker(f"libc.syscall(434, {stranger.pid}, 0)") == -1
        assert worker("os.kill(os.getppid(), 0)") is None
        assert worker("os.setpgid(0, os.getppid())") == "EPERM"
        assert worker("os.sched_setaffinity(os.getppid(), os.sched_getaffinity(0))") == "EPERM"
        assert worker("os.getpriority(os.PRIO_USER, 0)") == "EPERM"
        assert worker("os.kill(-1 << 31, 0)") == worker("fcntl.fcntl(0, fcntl.F_SETOWN, -1 << 31)") == "ESRCH"
        assert (worker("os.sched_getscheduler(-1)"), worker("os.sched_getaffinity(-1)")) == ("EINVAL", "ESRCH")
        worker.do("def cat(**how): return subprocess.Popen(['cat'], stdin=subprocess.PIPE, **how)")
        worker.do("leader = cat(process_group=0); member = cat(process_group=leader.pid)")
        worker.do("os.setpriority(os.PRIO_PGRP, leader.pid, 19); time.clock_gettime(~member.pid << 3 | 2)")
        worker.do("fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, member.pid)")
        assert worker("os.getpriority(os.PRIO_PROCESS, member.pid)") == 19
        worker.do("leader.stdin.close(); os.waitid(os.P_PID, leader.pid, os.WEXITED | os.WNOWAIT)")
        assert worker("os.getpgid(leader.pid) == leader.pid, os.getsid(leader.pid) == os.getsid(0)") == (True, True)
        assert worker("os.getpriority(os.PRIO_PROCESS, leader.pid), os.sched_getscheduler(leader.pid)") == (19, 0)
        assert worker("select.select([libc.syscall(434, leader.pid, 0)], [], [], 0)[0] != []")  # pidfd_open
        assert worker("os.kill(leader.pid, 0), leader.wait(), attempt(os.kill, leader.pid, 0)") == (None, 0, "ESRCH")
        assert worker(
            "os.killpg(leader.pid, signal.SIGTERM), os.waitid(os.P_PID, member.pid, os.WEXITED | os.WNOWAIT)[3]"
        ) == (None, 15)
        assert worker("os.killpg(leader.pid, 0), member.wait(), attempt(os.killpg, leader.pid, 0)") == (
            None,
            -15,
            "ESRCH",
        )
        assert worker("os.kill(-1, 0)") == "ESRCH"
        worker.do("""
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])  # by default it does nothing
            last = os.fork() or os._exit(signal.sigwait([signal.SIGURG]))
            os.kill(-1, signal.SIGURG)
        """)
        assert worker("os.waitpid(last, 0)[1] >> 8 == signal.SIGURG, signal.sigpending() or None") == (True, None)
        assert worker("os.uname().nodename") == "chio-sandbox"


def test_a_signal_ends_a_call_that_waits_and_repeats_no_other(project):
    with puppet.confined(project, *SECCOMP) as worker:
        worker.do("""
            import ctypes
            libc = ctypes.CDLL(None, use_errno=True)
            os.mkfifo("/tmp/fifo")
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        """)
        assert worker("{libc.mkdir(b'/tmp/d', 0o700) or libc.rmdir(b'/tmp/d') for _ in range(300)}") == {0}
        assert worker("libc.open(b'/tmp/fifo', os.O_RDONLY), errno.errorcode[ctypes.get_errno()]") == (-1, "EINTR")
        worker.do("signal.setitimer(signal.ITIMER_REAL, 0)")
        assert worker("os.open('/tmp/fifo', os.O_WRONLY | os.O_NONBLOCK)") == "ENXIO"


def test_bad_arguments_get_the_errors_that_linux_gives(project):
    script = """
        import ctypes, errno, mmap, os, resource
        libc = ctypes.CDLL(None, use_errno=True)
        pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
        end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
        libc.munmap(ctypes.c_void_p(end), mmap.PAGESIZE)
        def tried(call, *arguments):
            return call(*arguments) >= 0 or errno.errorcode[ctypes.get_errno()]
        for last in (b"/\\0", b"//"):
            pages[mmap.PAGESIZE - 2 : mmap.PAGESIZE] = last
            print(tried(libc.access, ctypes.c_void_p(end - 2), 0))
        print([tried(libc.access, path, 0) for path in (None, ctypes.c_void_p(-8), b"/" * 4095, b"/" * 4096)])
        print(tried(libc.stat, b"/", ctypes.c_void_p(end - 8)), tried(libc.uname, None))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        print(tried(libc.open, b"/", 0), flush=True)
        os._exit(0)
    """
    said = "True\nEFAULT\n['EFAULT', 'EFAULT', True, 'ENAMETOOLONG']\nEFAULT EFAULT\nEMFILE\n"
    assert ok(project.python(script, *SECCOMP)).stdout == said


def test_the_summary_names_what_this_back_end_lacks(project):
    script = """
        import ctypes
        libc = ctypes.CDLL(None)
        print(libc.ptrace(0, 0, 0, 0), libc.unshare(0x10000000))
        raise SystemExit(1)
    """
    result = project.python(script, *SECCOMP)
    assert result.stdout == "-1 -1\n"
    assert "tried to trace another" in result.stderr
    assert "refused a namespace" in result.stderr or not HAS_NAMESPACES  # a container refuses it first


WATCHING = """
    import ctypes, select
    libc = ctypes.CDLL(None)
    queue, CREATE, IGNORED = libc.inotify_init1(os.O_CLOEXEC), 0x100, 0x8000

    def heard_until(last):
        events = []
        while last not in events:
            assert select.select([queue], [], [], 100)[0], events
            record = os.read(queue, 272)
            events.append((*struct.unpack_from("iI", record), record[16:].rstrip(b"\\0").decode()))
        return events
"""


def test_inotify_tells_only_of_names_that_the_worker_may_see(project):
    project.write("own/leaving/file")
    grant = '"/workspace/own" = ["read", "write"]\n"/workspace/shown" = ["read"]'
    project.write("chio.toml", f"[grant.resources]\n{grant}")
    with puppet.confined(project, *SECCOMP) as worker:
        worker.do(WATCHING)
        paths = (b".", b"own/leaving", b"/tmp", b"own", b"chio.toml")
        worker.do(f"top, leaving, tmp, own, hidden = (libc.inotify_add_watch(queue, path, CREATE) for path in {paths})")
        assert worker("leaving > 0, hidden") == (True, -1)
        project.write("hidden")
        (project.workspace / "own/leaving").rename(project.top / "left")
        project.write("../left/private")
        project.write("shown")
        assert worker("heard_until((top, CREATE, 'shown'))[:-1]") == []
        worker.do("[Path(f'/tmp/{number}').touch() for number in range(400)]")  # more than the socket holds
        assert worker("heard_until((tmp, CREATE, '399')) == [(tmp, CREATE, str(n)) for n in range(400)]") is True
        assert worker("libc.inotify_rm_watch(queue, tmp), heard_until((tmp, IGNORED, ''))[:-1]") == (0, [])
        # The quarantine takes this file, so the host's directory never changes.
        worker.do("Path('own/.envrc').touch(); heard_until((own, CREATE, '.envrc'))")
        assert not (project.workspace / "own/.envrc").exists()
        worker.do("for _ in range(140): os.close(libc.inotify_init1(0))")  # a user may have 128 at once


def test_a_directory_that_was_just_used_is_followed_when_the_host_moves_it(project):
    project.write("first/file", "moved")
    with puppet.confined(project, *SECCOMP) as worker:
        worker.do("held = os.open('first', os.O_RDONLY); read = lambda: os.read(os.open('file', 0, dir_fd=held), 9)")
        assert worker("read(), read()") == (b"moved", b"moved")
        (project.workspace / "first").rename(project.workspace / "second")
        project.write("first/file", "another")
        assert worker("read(), read()") == (b"moved", b"moved")
        (project.workspace / "second").rename(project.top / "outside")
        assert worker("read()") == "ENOENT"


def test_a_directory_that_was_just_passed_is_not_trusted_once_it_has_changed(project):
    project.write("../outside/file", "private")
    for name in ("swapped", "locked", "remade", "moved", "other"):
        project.write(f"{name}/file", name)
    with puppet.confined(project, *SECCOMP) as worker:
        worker.do(
            "def read(name): return [attempt(Path(f'{up}{name}/file').read_text) for up in ('', 'other/../') * 2]"
        )
        assert worker("read('swapped')") == ["swapped"] * 4
        shutil.rmtree(project.workspace / "swapped")
        (project.workspace / "swapped").symlink_to(project.top / "outside")
        assert worker("read('swapped')") == ["ENOENT"] * 4
        assert worker("read('locked'), os.chmod('locked', 0o600), read('locked')")[2] == ["EACCES"] * 4
        worker.do("os.chmod('locked', 0o700); read('moved'); os.rename('moved', 'away'); os.symlink('other', 'moved')")
        assert worker("read('moved')") == ["other"] * 4
        worker.do("os.unlink('moved'); os.symlink('away', 'moved')")
        assert worker("read('moved')") == ["moved"] * 4
        assert worker("read('remade/../other')") == ["other"] * 4
        worker.do("os.unlink('remade/file'); os.rmdir('remade')")
        assert worker("read('remade/../other')") == ["ENOENT"] * 4


@pytest.mark.thorough
def test_a_signal_ends_an_open_and_a_start_that_wait_for_the_user(project):
    file = project.write("../elsewhere/tool", "#!/bin/sh\n", mode=0o755)
    with puppet.confined(project, *SECCOMP, "--ask") as worker:
        worker.do("""
            import ctypes
            libc = ctypes.CDLL(None, use_errno=True)
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        """)
        for call in ("open", "execv"):
            assert worker(f"libc.{call}(b'{file}', None), errno.errorcode[ctypes.get_errno()]") == (-1, "EINTR")
        worker.do("signal.setitimer(signal.ITIMER_REAL, 0)")


def test_calls_that_come_one_by_one_cannot_keep_the_supervisor_from_its_other_work():
    """Each comes while the last one's receipt is signed, so none waits when the dispatcher has just answered."""
    (reader, writer), served = os.pipe(), []
    unsigned = SimpleNamespace(sign_next=lambda: len(served) < 50 and os.write(writer, b"."))
    dispatcher = Dispatcher(
        SimpleNamespace(kernel=SimpleNamespace(receipts=0), unsigned=unsigned), [], None, None, None, []
    )
    dispatcher.also_read(reader, lambda: served.append(os.read(reader, 1)) or time.sleep(0.002))
    os.write(writer, b".")
    (serve,) = dispatcher.readers.values()
    serve()
    dispatcher.close(), os.close(reader), os.close(writer)
    assert 1 <= len(served) <= 4


def test_refused_namespaces_cannot_pile_up_ahead_of_the_events_that_end_a_run(tmp_path):
    told, proc = [], os.open(tmp_path, os.O_PATH)
    nest = Neighbours(0, [], told.append).handlers["nest"]
    for number in range(100):
        (tmp_path / "comm").write_text(f"name{number // 2}\n")
        with pytest.raises(PermissionError):
            nest(SimpleNamespace(call="unshare", proc=proc), 0)
    os.close(proc)
    assert [each.program for each in told] == [f"name{number}" for number in range(16)]
