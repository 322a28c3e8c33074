"""A watcher inside hears the host's changes as one on the host does."""

import contextlib
import os
import select
import shutil
import signal
import time
from itertools import count, groupby
from pathlib import Path

import pytest

from chio_sandbox.linux import descriptors
from support.launching import descendants
from support.project import BACKEND, TIMEOUT
from support.puppet import confined, on_host, patched

ECHOED = pytest.mark.only_on("namespaces", "the other passes on Linux's own events, and makes none up")

WATCHER = """
import ctypes, select
libc = ctypes.CDLL(None)
queue, watched = libc.inotify_init1(0), {}
KINDS = {2: 'modify', 4: 'attrib', 8: 'close', 0x40: 'from', 0x80: 'to', 0x100: 'create', 0x200: 'delete',
         0x400: 'deleted'}

def watch(*names):
    for name in names:
        watched[libc.inotify_add_watch(queue, name.encode(), sum(KINDS))] = name

def heard_until(last):
    heard = []
    while last not in heard and select.select([queue], [], [], 30)[0]:
        records = os.read(queue, 1 << 16)
        while records:
            number, mask, _, size = struct.unpack_from('iIII', records)
            name, records = os.fsdecode(records[16 : 16 + size].rstrip(b'\\0')), records[16 + size :]
            if kind := KINDS.get(mask & 0xFFF):
                path = os.path.normpath(f'{watched[number]}/{name}')
                heard.append(f"{kind} {path}{'/' if mask >> 30 else ''}")
    return heard
"""
_marks = count()


@contextlib.contextmanager
def watching(puppet, project, *names):
    """Gives a function that returns the events since its last call."""
    with puppet as process:
        process.do(WATCHER + f"watch('.', *{names})")

        def heard():
            (project.workspace / (mark := f"mark{next(_marks)}")).mkdir()
            events = process(f"heard_until('create {mark}/')")
            assert f"create {mark}/" in events
            return [event for event in events if " mark" not in event]

        yield process, heard


@pytest.mark.thorough
def test_each_change_raises_the_events_that_it_raises_on_the_host(each_user):
    top, outside = each_user.workspace, each_user.top / "outside"
    each_user.write("src/known")
    file, odd = top / "src/file", top / os.fsdecode(b"src/\xff\n")
    steps = [
        lambda: file.write_text("made"),
        lambda: file.write_text("changed"),
        lambda: file.chmod(0o600),
        lambda: file.rename(top / "src/renamed"),
        lambda: (top / "src/renamed").rename(top / "moved"),
        lambda: (top / "moved").rename(outside),
        lambda: outside.rename(file),
        lambda: file.unlink(),
        lambda: (top / "src/known").unlink(),
        lambda: file.mkdir(),
        lambda: file.rename(top / "directory"),
        lambda: (top / "directory").rmdir(),
        lambda: file.symlink_to("nowhere"),
        lambda: os.mkfifo(odd),
        lambda: odd.unlink(),
        lambda: shutil.rmtree(top / "src"),
    ]
    with (
        watching(confined(each_user), each_user, "src") as (_, inside),
        watching(on_host(each_user), each_user, "src") as (_, native),
    ):
        for step in steps:
            step()
            expected = set(native())
            # Once a directory has gone, seccomp can't tell that it was still in the grant, so it withholds its names.
            may_be_withheld = {"delete src/file"} if BACKEND == "seccomp" and step is steps[-1] else set()
            assert expected and set(inside()) | may_be_withheld == expected


@ECHOED
def test_a_watch_on_a_file_outlasts_each_way_of_saving_it(project):
    file = project.write("file")
    with watching(confined(project), project) as (worker, heard):
        worker.do("watch('file'); watched[max(watched)] = 'itself'")
        for save in (
            lambda: project.write("draft", "by a rename").rename(file),
            lambda: file.write_text("in place"),
            lambda: project.write("draft", "by a rename again").rename(file),
        ):
            save()
            assert {"modify itself", "close itself"} <= set(heard())


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [(), ("--fork",)], ids=["plain", "fork"])
def test_the_workers_own_changes_are_heard_once(project, flags):
    steps = """
        for top in ('src', 'node_modules'):
            Path(top, 'old').write_text('new'); os.mkdir(f'{top}/directory'); os.rename(f'{top}/old', f'{top}/new')
            os.chmod(f'{top}/new', 0o600); os.unlink(f'{top}/new'); os.rmdir(f'{top}/directory')
        """
    heard_by = []
    for puppet in (on_host(project), confined(project, *flags)):
        for name in ("src/old", "node_modules/old"):
            project.write(name)
        with watching(puppet, project, "src", "node_modules") as (worker, _):
            worker.do(steps)
            worker.do(f"os.mkdir('{(mark := f'mark{next(_marks)}')}')")  # a copy would not show one of the host's
            *events, last = worker(f"heard_until('create {mark}/')")
            assert last == f"create {mark}/"
            if flags:  # A fork's first change in a directory copies that. Linux may or may not merge repeats.
                events = [each for each in events if each not in ("attrib src/", "attrib node_modules/")]
            if BACKEND == "seccomp":  # which watches a directory's quarantine only from the next tick
                events = [each for each in events if "node_modules" not in each]
            heard_by.append([each for each, _ in groupby(events)])
    assert heard_by[1] == heard_by[0]


def test_a_name_outside_the_grant_raises_no_event(project):
    project.write("open/file")
    with confined(project, "--allow", "/workspace/open:read") as worker:
        worker.do(WATCHER + "watch('.', 'open')")
        project.write("hidden").rename(project.workspace / "open/shown")
        (project.workspace / "open/file").rename(project.workspace / "hidden")
        (project.workspace / "open/last").mkdir()
        assert worker("heard_until('create open/last/')") == ["to open/shown", "from open/file", "create open/last/"]


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["write only", "on the way", "rule", "mode"])
def test_a_directory_that_may_not_be_listed_tells_of_no_new_name(project, how):
    known, _ = project.write("drop/known"), project.write("drop/open/file")
    flags = ["--allow", "/workspace/drop:write", "--allow", "/workspace/open:read"]
    project.write("open/file")
    if how == "on the way":
        flags += ["--allow", "/workspace/drop/open:read"]
    elif how == "rule":
        flags = []
        project.write("chio.toml", '[[rules]]\nname = "r"\ndeny = ["read"]\npaths = ["/workspace/drop"]')
    elif how == "mode":
        flags = []
    with confined(project, *flags) as worker:
        worker.do(WATCHER + "os.stat('drop/known'); watch('drop', 'open')")
        known.parent.chmod(0o300 if how == "mode" else 0o700)
        if BACKEND == "seccomp" and how in ("write only", "rule"):  # as Linux does, it refuses the watch
            assert worker("watched[-1]") == "drop"
        else:
            assert worker("heard_until('attrib drop/')") == ["attrib drop/"]
        assert worker("attempt(os.listdir, 'drop')") in ("EACCES", ["open"])
        project.write("drop/private", "text")
        known.unlink()
        of_known = ["delete drop/known"] if BACKEND == "namespaces" else []  # the other remembers no look-up
        (project.workspace / "open/last").mkdir()
        assert worker("heard_until('create open/last/')") == [*of_known, "create open/last/"]
    known.parent.chmod(0o700)


@pytest.mark.thorough
@pytest.mark.only_on("namespaces", "it patches their FUSE")
@pytest.mark.parametrize("step", ["contents.Contents.open", "contents.Contents.release", "locks.Locks.setlk"])
def test_a_change_made_while_the_worker_reads_is_not_taken_for_its_own(project, step):
    file = project.write("file")
    patch = f"""
from chio_sandbox.brokers.files.fuse import contents
from chio_sandbox.brokers.files.fuse import locks
def then_edit(*arguments, step={step}, edits=[1]):
    reply = step(*arguments)
    if edits and __import__('os').path.exists('now') and edits.pop():
        with open({str(file)!r}, 'w') as file: file.write('edited')
    return reply
{step} = then_edit
"""
    with watching(patched(project, patch), project) as (worker, heard):
        project.write("now")
        worker.do("with open('file') as file: fcntl.flock(file, fcntl.LOCK_SH)\nos.listdir()")
        assert {"modify file", "close file"} <= set(heard())


def test_the_last_of_a_burst_of_saves_is_heard(project):
    file = project.write("file")
    with confined(project) as worker:
        worker.do(WATCHER + "watch('.'); last = None")
        worker.do("""
            def follow():
                global last
                while os.read(queue, 1 << 16): last = Path('file').read_text()
            threading.Thread(target=follow, daemon=True).start()
            """)
        for number in range(60):
            with file.open("w") as saving:
                time.sleep(number / 50_000)  # so that the write meets each step of the truncation's echo
                saving.write(str(number))
            assert worker(f"any(last == '{number}' or time.sleep(0.002) for _ in range(15_000))")


def test_echoes_leave_no_trace(project):
    with watching(confined(project), project) as (_, heard):
        file = project.write("file", "text")
        before = file.stat()
        assert "close file" in heard()
        assert file.stat() == before
    assert not [each for each in project.receipts() if "file" in str(each["action"]["parameters"].get("path"))]


def test_what_the_worker_is_using_keeps_its_name(project):
    with confined(project) as worker:
        for number in range(40):
            (project.workspace / str(number)).mkdir()
            shutil.copy("/bin/true", project.workspace / f"true{number}")
            steps = f"code = subprocess.call('./true{number}'); os.chdir('{number}'); at = os.getcwd(); os.chdir('..')"
            assert worker(f"{steps}; code, os.path.basename(at)") == (0, str(number))


def test_a_directory_that_is_entered_during_its_echo_keeps_its_name(project):
    with confined(project) as worker:
        worker.do("top = os.getcwd()")
        for number in range(150):
            (project.workspace / str(number)).mkdir()
            steps = f"os.chdir(f'{{top}}/{number}'); {{os.path.basename(os.getcwd()) for _ in range(200)}}"
            assert worker(steps) == {str(number)}


@ECHOED
def test_changes_are_found_after_the_queue_overflows(project):
    edited, removed = project.write("src/edited"), project.write("src/removed")
    noise = [project.write(f"noise{number}") for number in (1, 2)]
    patch = "from chio_sandbox.brokers.files.fuse import tree; tree.CACHE_SECONDS = 3600"
    with watching(patched(project, patch), project, "src") as (worker, heard):
        worker.do("os.stat('src/edited'); os.stat('src/removed')")
        worker.process.send_signal(signal.SIGSTOP)
        for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 2):
            os.utime(noise[number % 2])
        edited.write_text("edited")
        removed.unlink()
        project.write("src/made")
        worker.process.send_signal(signal.SIGCONT)
        assert worker("os.stat('src/edited').st_size, os.path.exists('src/removed')") == (6, False)
        assert {"modify src/edited", "delete src/removed", "create src/made"} <= set(heard())


@pytest.mark.parametrize("how", ["removed", "moved away"])
@ECHOED
def test_a_directory_that_is_made_anew_tells_its_watchers_what_differs(project, how):
    for name in ("src/edited", "src/removed", "src/deep/edited"):
        project.write(name)
    top = project.workspace / "src"
    with watching(confined(project), project, "src", "src/deep") as (worker, heard):
        worker.do("os.stat('src/edited'); os.stat('src/removed'); os.stat('src/deep/edited')")
        worker.process.send_signal(signal.SIGSTOP)
        shutil.rmtree(top) if how == "removed" else top.rename(project.top / "old")
        for name in ("src/edited", "src/made", "src/deep/edited"):
            project.write(name, "new")
        worker.process.send_signal(signal.SIGCONT)
        assert {"modify src/edited", "delete src/removed", "create src/made", "modify src/deep/edited"} <= set(heard())
        project.write("src/deep/later")
        assert "create src/deep/later" in heard()


def test_a_supervisor_killed_among_echoes_leaves_no_process(project):
    with confined(project) as worker:
        worker.do("""
            def churn():
                while True: attempt(os.mkdir, 'mine'); attempt(os.rmdir, 'mine')
            threading.Thread(target=churn, daemon=True).start()
            """)
        family = [descriptors.of_process(pid) for pid in descendants(worker.process.pid)]
        assert len(family) >= 2
        for number in range(300):
            project.write(str(number))
        worker.process.kill()
        for each in family:
            assert select.select([each], [], [], TIMEOUT)[0]
            os.close(each)
