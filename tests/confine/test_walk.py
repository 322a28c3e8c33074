"""The seccomp back end resolves every path itself. It must find what Linux would, and nothing outside the view."""

import os
import sys
import textwrap

import pytest

from chio_sandbox.confine.seccomp.run_dir import RunDir
from chio_sandbox.store import sandboxes
from chio_sandbox.store.state_dir import StateDir
from support.launching import CHIO_RUN, on_altered_host
from support.project import TIMEOUT, ok
from support.puppet import patched

SECCOMP = ("--backend", "seccomp")
PRELUDE = """
import errno, os, sys

def tried(function, *arguments, **options):
    try:
        result = function(*arguments, **options)
    except OSError as error:
        return errno.errorcode[error.errno]
    return result if isinstance(result, (str, bytes, list)) else "ok"

def read(path, **options):
    return os.read(os.open(path, os.O_RDONLY, **options), 99)
"""
SPELLINGS = """
import itertools, stat, tempfile
for place in (".", sys.argv[2]):
    os.chdir(top := os.path.abspath(tempfile.mkdtemp(dir=place)))
    os.makedirs("a/b/c/d/e"); os.chdir("a/b/c"); open("f", "w").close(); open("d/f", "w").close()
    links = {"to-e": "d/e", "to-f": "f", "slash": "f/", "loop": "loop", "dangling": "no", "whole": top + "/a/b/c/d"}
    for name, text in links.items():
        os.symlink(text, name)
    names = {os.lstat(os.path.join(at, name)).st_ino: os.path.join(at, name)[len(top):]
             for at, inner, files in os.walk(top) for name in inner + files}
    here = os.open(".", os.O_RDONLY)
    for parts in itertools.product((*links, "d", "f", "no", "..", "."), ("", ".", "..", "f", "../f", "no/..")):
        for path in (parts[0], "/".join(parts), f"/proc/self/fd/{here}/" + "/".join(parts)):
            for follows in (True, False):
                print(tried(lambda: names[os.stat(path, dir_fd=here, follow_symlinks=follows).st_ino]), parts, follows)
    os.rename("../c", "../moved")
    print(os.getcwd()[len(top):], tried(read, "f", dir_fd=here))
    os.rename("d", "was"); os.symlink("was/e", "d")
    print(tried(os.stat, "d/f"), tried(os.stat, "d/../f"), tried(os.stat, "x" * 256))
    os.chdir("was/e"); os.rmdir("../e")
    print(tried(os.getcwd), tried(os.mkdir, "new"), tried(os.chdir, ".."), os.getcwd()[len(top):])
    for _ in range(20):
        os.mkdir("x" * 250); os.chdir("x" * 250)
    os.symlink("deep", "link"); print(os.readlink("link"), os.listdir()); os.unlink("link")
    for _ in range(20):
        os.chdir(".."); os.rmdir("x" * 250)
    os.chdir(sys.argv[1])
"""
FIFOS = """
import signal, threading
os.mkfifo("fifo")
print(tried(os.open, "fifo", os.O_WRONLY | os.O_NONBLOCK))
def write():
    with open("fifo", "w") as fifo:
        fifo.write("through")
for _ in range(5):
    (writer := threading.Thread(target=write)).start()
    with open("fifo") as fifo:
        print(fifo.read())
    writer.join()
def interrupt(*_):
    raise OSError(errno.EINTR, "")
signal.signal(signal.SIGALRM, interrupt); signal.setitimer(signal.ITIMER_REAL, 0.1)
print(tried(read, "fifo"), tried(os.open, "fifo", os.O_WRONLY | os.O_NONBLOCK))
"""


def python(source):
    return sys.executable, "-c", PRELUDE + textwrap.dedent(source)


def said(project, source):
    return ok(project.run(*SECCOMP, "--", *python(source))).stdout.split()


def test_each_spelling_leads_where_it_does_on_linux(each_user):
    command = *python(SPELLINGS + FIFOS), each_user.workspace
    confined = ok(each_user.run(*SECCOMP, "--", *command, "/tmp")).stdout
    (each_user.workspace / "fifo").unlink()
    native = ok(each_user.native(*command, each_user.home)).stdout
    assert confined.splitlines() == native.splitlines()


def test_a_remembered_directory_that_has_gone_leads_nowhere(project):
    for name in ("moved/file", "removed/file"):
        project.write(name, "text")
    never_stale = "from chio_sandbox.confine.seccomp import walk; walk._FRESH_SECONDS = 1000"
    with patched(project, never_stale, *SECCOMP) as worker:
        worker.do("os.stat('removed/file')")
        (project.workspace / "removed").rename(project.workspace / "elsewhere")
        seen = [worker("os.mkdir('removed/.')"), worker("os.open('removed/.', os.O_CREAT)")]
        seen.append(worker("os.rename('moved', 'moved/../there'); os.stat('moved/../there') and 'found'"))
    assert seen == ["ENOENT"] * 3
    assert [path for _, _, path in project.calls() if "/removed" in path] == []


def test_a_descriptor_reopens_with_no_more_than_its_own_access(each_user):
    source = """
        reader, writer = os.pipe(); os.write(writer, b"piped")
        print(read(f"/dev/fd/{reader}"), tried(read, f"/dev/fd/{writer}"))
        print(tried(os.open, f"/dev/fd/{reader}", os.O_WRONLY))
        open("/tmp/gone", "w").write("kept"); gone = f"/dev/fd/{os.open('/tmp/gone', os.O_RDONLY)}"
        os.unlink("/tmp/gone")
        print(read(gone), tried(os.open, gone, os.O_RDWR), tried(os.open, gone, os.O_TRUNC), os.readlink(gone))
        print(tried(os.open, f"/dev/fd/{os.open('/usr/bin/env', os.O_RDONLY)}", os.O_WRONLY))
    """
    expected = "b'piped' EACCES EACCES b'kept' ok ok /tmp/gone (deleted) EROFS"  # scratch is the worker's own
    assert said(each_user, source) == expected.split()


def test_a_name_that_ends_like_a_deleted_files_is_not_judged_as_another(project):
    source = """
        os.makedirs("shut/inner (deleted)", 0o700); fd = os.open("shut/inner (deleted)", os.O_RDONLY)
        os.chmod("shut", 0); print(tried(os.fchmod, fd, 0o777)); os.chmod("shut", 0o700)
    """
    assert ok(project.run(*SECCOMP, "--", *python(source))).stdout == "EPERM\n"
    assert "/workspace/shut/inner" not in [path for _, _, path in project.calls()]


def test_proc_shows_only_the_worker_and_its_view(each_user):
    source = """
        import mmap, subprocess
        print(tried(os.stat, f"/proc/{os.getppid()}"))
        print([n for n in os.listdir("/proc") if n.isdigit()] == [str(os.getpid())])
        absent = "self/mem self/net/tcp self/ns/mnt self/map_files cmdline".split()
        print(*{tried(read, f"/proc/{name}") for name in absent})
        print(tried(os.open, "/proc/self/oom_score_adj", os.O_WRONLY), tried(os.open, "/dev/tty", os.O_RDWR))
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd="/tmp")
        print(os.readlink(f"/proc/{child.pid}/cwd"), read("/proc/sys/kernel/hostname").decode())
        with open("/tmp/mapped", "w+") as file:
            file.truncate(1); mapped = mmap.mmap(file.fileno(), 1)
        print(" /tmp/mapped\\n" in open("/proc/self/maps").read(), "chio /tmp " in open("/etc/mtab").read())
    """
    expected = "ENOENT True ENOENT EACCES ENXIO /tmp chio-sandbox True True"
    assert said(each_user, source) == expected.split()


def test_dev_tty_is_the_callers_own_terminal(each_user):
    source = """
        pid, master = os.forkpty()
        if not pid:
            os.write(os.open("/dev/tty", os.O_WRONLY), os.ttyname(0).encode()); os._exit(0)
        name = os.read(master, 99).decode(); os.wait()
        print(sorted(os.listdir("/dev/pts")) == [os.path.basename(name), "ptmx"])
        os.close(master); print(*os.listdir("/dev/pts"))
    """
    assert said(each_user, source) == ["True", "ptmx"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's dispatcher could read more than its worker")
def test_roots_worker_reads_of_the_system_only_what_anyone_may(project):
    for name, mode in (("open", 0o644), ("private", 0o600), ("closed/open", 0o644)):
        project.write(f"../system/{name}", "text", mode)
    (project.top / "system/closed").chmod(0o700)
    source = """
        os.chdir("/usr/src")
        print(*(tried(read, name) for name in ("open", "private", "closed/open", "closed/../open")))
        print(tried(os.listdir, "closed"), tried(os.stat, "closed/open"))
        print(tried(lambda: os.chdir("closed") or read("open")))
    """
    result = on_altered_host(
        project, f"bind('{project.top}/system', '/usr/src')", CHIO_RUN, *SECCOMP, "--", *python(source)
    )
    assert ok(result).stdout.split() == ["b'text'", *["EACCES"] * 6]


def test_scratch_of_any_depth_and_mode_is_removed_without_following_links(each_user):
    kept = each_user.write("../outside/kept", "kept", 0o400)
    source = f"""
        from chio_sandbox.confine.seccomp.run_dir import RunDir
        from chio_sandbox.store.state_dir import StateDir
        run = RunDir(StateDir({str(each_user.state)!r}), "run"); os.chdir(run.path + "/scratch")
        sys.setrecursionlimit(80); name = 'x' * 50
        for depth in range(120):
            os.symlink({str(kept.parent)!r}, "link"); os.mkdir(name); above = os.open(".", os.O_PATH)
            os.chdir(name)
            if depth % 50 == 1:
                os.chmod(f"/proc/self/fd/{{above}}", 0)
            os.close(above)
        os.chmod(".", 0)
        run.close()
    """
    ok(each_user.native(*python(source)))
    assert os.listdir(each_user.state / "sandboxes") == []
    assert (kept.read_text(), kept.stat().st_mode & 0o777) == ("kept", 0o400)


@pytest.mark.thorough
def test_a_walk_and_a_copy_of_maps_are_bounded(project):
    source = """
        import mmap
        os.chdir("/tmp"); os.mkdir(name := "x" * 30)
        for _ in range(800):
            os.mkdir("above"); os.rename(name, f"above/{name}"); os.rename("above", name)
        for depth in range(8):
            os.symlink(f"{name}/" * 100, "down/" * depth + "down")
        print(tried(os.stat, "down/" * 2))
        os.mkdir("other"); os.chmod("other", 0o700)  # so the walk remembers no directory
        print(tried(os.stat, "down/" * 8))
        file = open("down/file", "w+b"); file.truncate(1)
        for count in (1, 400):
            kept = [mmap.mmap(file.fileno(), 1) for _ in range(count)]
            print(os.fstat(os.open("/proc/self/maps", os.O_RDONLY)).st_size > 0)  # only a copy has a size
    """
    assert ok(project.run(*SECCOMP, "--", *python(source))).stdout.split() == ["ok", "ENAMETOOLONG", "True", "False"]


def test_a_sweep_takes_a_killed_runs_directory_and_leaves_a_live_ones(project):
    state = StateDir(str(project.state))
    live = RunDir(state, "live")
    os.close(sandboxes.create(state, "killed")[1])
    sandboxes.sweep(state)
    assert os.listdir(project.state / "sandboxes") == ["live"]
    live.close()


@pytest.mark.thorough
def test_a_path_granted_later_appears_in_scratch_and_from_the_workers_home(project_in_tmp):
    project = project_in_tmp
    project.write("../home/notes/file", "notes")
    source = "import os; print(); input(); print(open(os.path.expanduser('~/notes/file')).read())"
    with project.start_python(source, *SECCOMP) as worker:
        worker.stdout.readline()
        ok(project.ctl("allow", "last", "-r", "~/notes"))
        assert worker.communicate("\n", timeout=TIMEOUT)[0] == "notes\n"


@pytest.mark.thorough
@pytest.mark.only_on("namespaces", "it needs both back ends")
def test_a_kept_home_serves_each_back_end_in_turn(project):
    outside = project.write("../outside")
    first = f"umask 077; mkdir ~/own; echo 'echo ran' > ~/own/tool; chmod u+x ~/own/tool; ln -s {outside} ~/link"
    ok(project.sh(first, *SECCOMP, "--home", "kept"))
    for backend in ("namespaces", "seccomp"):
        again = project.sh("cd ~/own && echo >> tool && ./tool", "--backend", backend, "--home", "kept")
        assert (ok(again).stdout, outside.stat().st_uid) == ("ran\n", os.geteuid())
