"""Each program that a worker starts has a receipt, and starts as it would outside."""

import json
import os
import signal
import sys

import pytest

from chio_sandbox import Computer
from chio_sandbox.linux.syscall_policy import INIT_THREADS, STARTER_THREAD
from support.project import BACKEND, ok
from support.puppet import for_init, patched

TRUE = os.path.realpath("/bin/true")

WAYS = """
import ctypes, errno, mmap, os, threading
libc = ctypes.CDLL(None, use_errno=True)
TRUE, INIT = os.path.realpath("/bin/true"), os.getppid()

def in_memory():
    os.write(fd := libc.memfd_create(b"made", 0), open(TRUE, "rb").read())
    return fd

def undumpable(word):
    libc.prctl(4, 0, 0, 0, 0)
    os.execv(TRUE, ["true", word])

def from_mapping(word):
    # No page of the file has been touched, so reading the path waits for the file broker.
    mapped = mmap.mmap(os.open("path.bin", os.O_RDONLY), 0, access=mmap.ACCESS_COPY)
    fail(libc.execv(ctypes.byref(ctypes.c_char.from_buffer(mapped)), (ctypes.c_char_p * 3)(b"true", word.encode())))

def from_thread(word):
    (thread := threading.Thread(target=os.execv, args=(TRUE, ["true", word]))).start()
    thread.join()

def from_the_depths(word):
    os.chdir("/tmp")
    for _ in range(20):
        os.mkdir("d" * 250), os.chdir("d" * 250)
    os.symlink(TRUE, "link")
    os.execv("./link", ["link", word])

def fail(result):
    raise OSError(ctypes.get_errno(), "failed")

ways = {
    "search": lambda word: os.execvpe("true", ["true", word], {"PATH": "/tmp/a:/tmp/b:.:/usr/bin:/bin"}),
    "descriptor": lambda word: os.execve(os.open(TRUE, os.O_RDONLY), ["true", word], {}),
    "memfd": lambda word: os.execve(in_memory(), ["true", word], {}),
    "dev-fd": lambda word: os.execv(f"/dev/fd/{in_memory()}", ["true", word]),
    "script": lambda word: os.execv("./script", ["script", word]),
    "relative": lambda word: (os.chdir("/tmp"), os.symlink(TRUE, "link"), os.execv("../tmp/link", ["lie", word])),
    "undumpable": undumpable,
    "mapping": from_mapping,
    "thread": from_thread,
    "deep": from_the_depths,
    "long": lambda word: os.execv(TRUE, ["true", word, *["x" * 100_000] * 3, "\\udcff", ""]),
    "missing": lambda word: os.execv("/tmp/missing", ["missing", word]),
    "directory": lambda word: os.execv("/tmp", ["tmp", word]),
    "plain-file": lambda word: os.execv("path.bin", ["path.bin", word]),
    "loop": lambda word: (os.symlink("loop", "/tmp/loop"), os.execv("/tmp/loop", ["loop", word])),
    "bad-address": lambda word: fail(libc.execv(ctypes.c_void_p(8), None)),
    "of-init": lambda word: os.execv(f"/proc/{INIT}/exe", ["init", word]),
}
for word, way in ways.items():
    if not (child := os.fork()):
        try:
            way(word)
        except OSError as error:
            os._exit(error.errno)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print(word, errno.errorcode[code])
"""


def test_every_way_to_start_a_program_leaves_one_receipt_and_a_failed_search_none(each_user):
    script = each_user.write("script", "#!/bin/sh\n", mode=0o755)
    each_user.write("path.bin", os.fsencode(TRUE) + b"\0")

    failed = ok(each_user.python(WAYS)).stdout.splitlines()

    errors = ["missing ENOENT", "directory EACCES", "plain-file EACCES", "loop ELOOP", "bad-address EFAULT"]
    assert failed == [*errors, "of-init EACCES" if BACKEND == "namespaces" else "of-init ENOENT"]
    (kept,) = each_user.state.glob("commands/*.jsonl")
    _, _, *commands = (json.loads(line)["command"] for line in kept.read_text().splitlines())
    _, *starts = each_user.starts()
    assert [(words[1], start["file"]) for words, start in zip(commands, starts, strict=True)] == [
        *(("search", TRUE), ("descriptor", TRUE)),
        *(("memfd", "/memfd:made (deleted)"), ("dev-fd", "/memfd:made (deleted)"), ("script", str(script))),
        *((word, TRUE) for word in ("relative", "undumpable", "mapping", "thread")),
        *(("deep", "" if BACKEND == "namespaces" else TRUE), ("long", TRUE)),
    ]
    assert (starts[5]["program"], starts[5]["cwd"], commands[5][0]) == ("link", "/tmp", "lie")
    assert (starts[-1]["argument_count"], commands[-1][2:]) == (6, [*["x" * 100_000] * 3, "%FF", ""])


def test_a_start_is_not_counted_or_asked_about_and_its_arguments_stay_out_of_the_log(project):
    project.write("../own.toml", '[profiles.bare]\ntools = ["fs.read"]')
    flags = ("--config", "../own.toml", "--profile", "bare", "--max-calls", "1", "--gate", "normal_change=ask")

    result = ok(project.sh("env true CANARY; env true CANARY", *flags))

    assert "0 calls allowed, none refused" in result.stderr
    assert [start["program"] for start in project.starts()] == ["sh", *["env", "true"] * 2]
    assert len({start["command_hash"] for start in project.starts()}) == 5
    assert "CANARY" not in json.dumps(project.all_receipts())
    history = Computer.open(project.workspace, state=project.state).history
    assert [each.command for each in history.receipts() if each.operation == "exec"][-1] == ["true", "CANARY"]
    history.verify()


def test_a_handled_signal_neither_fails_nor_repeats_a_start_that_waits_for_its_receipt(project):
    signalling = """if True:
        import glob, os, signal
        from chio_sandbox.supervisor.programs import Programs
        def below(pid):
            children = [int(n) for file in glob.glob(f"/proc/{pid}/task/*/children") for n in open(file).read().split()]
            return [each for child in children for each in (child, *below(child))]
        def words_of(pid):
            return open(f"/proc/{pid}/cmdline").read() if not below(pid) else ""
        def decide(self, start, decide=Programs.decide):
            if start.name == b"true":
                (worker,) = [pid for pid in below(os.getpid()) if "signal.SIGWINCH, print" in words_of(pid)]
                os.kill(worker, signal.SIGWINCH)
                while "State:\\tS" in (status := open(f"/proc/{worker}/status").read()) or "State:\\tR" in status:
                    os.sched_yield()  # until it has seen the signal, and waits on or has ended
            decide(self, start)
        Programs.decide = decide
        from chio_sandbox.cli.start import main; main()
    """
    worker = "import os, signal; signal.signal(signal.SIGWINCH, print); os.execv('/bin/true', ['true'])"

    ok(project.native(sys.executable, "-P", "-c", signalling, "--", sys.executable, "-c", worker))

    assert [start["program"] for start in project.starts()][1:] == ["true"]


def test_arguments_count_towards_the_limit_on_the_log(project):
    project.write("chio.toml", '[limits]\nlog = "1M"')

    result = project.sh("word=$(printf %0100000d 0); for _ in $(seq 100); do /bin/true $word; done")

    assert (result.returncode, "raise limits.log" in result.stderr) == (137, True)
    assert sum(file.stat().st_size for file in project.state.glob("commands/*")) < 1.2 * 2**20


@pytest.mark.thorough
@pytest.mark.only_on("namespaces", "the other's init has one thread")
def test_a_signal_to_a_thread_of_init_does_not_end_the_run(project):
    before_linux_6_12 = "from chio_sandbox.linux import landlock; landlock._SCOPES_SINCE_VERSION = 1000"
    with patched(project, for_init(before_linux_6_12)) as worker:
        worker.do(f"for thread in {STARTER_THREAD, *INIT_THREADS}: os.kill(thread, signal.SIGTERM)")
        assert worker("subprocess.call(['true'])") == 0
        for thread in (
            STARTER_THREAD,
            *INIT_THREADS,
        ):  # an older Linux would have ended init for a signal that the thread blocks
            blocked = worker(f"open('/proc/{thread}/status').read().split('SigBlk:')[1].split()[0]")
            assert int(blocked, 16) == 1 << signal.SIGCHLD - 1


@pytest.mark.thorough
@pytest.mark.only_on("namespaces", "the other refuses to run without a listener")
def test_where_the_host_has_the_listener_a_command_that_forks_at_once_still_runs(project):
    late_threads_and_no_listener = """if True:
        import ctypes, struct, time
        from chio_sandbox.confine.namespaces.starts import StartWatchers
        from chio_sandbox.linux import libc, process, seccomp
        allow_all = seccomp.BpfProgram(1, struct.pack("HBBI", 6, 0, 0, seccomp.ALLOW))
        def install(install=seccomp.install, **how):
            libc.syscall(seccomp.number("seccomp"), 1, seccomp._NEW_LISTENER, ctypes.addressof(allow_all))
            return install(**how)
        seccomp.install = install
        def start(*arguments, start=StartWatchers.__init__):
            time.sleep(2)
            start(*arguments)
        StartWatchers.__init__ = start
    """
    source = for_init(late_threads_and_no_listener) + "from chio_sandbox.cli.start import main; main()"

    result = project.native(sys.executable, "-P", "-c", source, "--", "sh", "-c", "env true; :")

    assert "have no receipts" in ok(result).stderr
