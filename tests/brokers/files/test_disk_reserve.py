"""However a worker writes, some of each disk stays free. The disks are small, and mounted for the test alone."""

import sys
import textwrap

import pytest

from support.launching import limits, on_altered_host
from support.project import BACKEND, ok

MIB = 1 << 20
REFUSED, ENDED = "writes were refused to keep some space", "ended to keep some space"
refusing_writes = pytest.mark.only_on("namespaces", "the other sees no write, and ends the run instead")
EMPTY_FILES = "i=0; while true > f$((i += 1)); do :; done; stat -f -c %d .; exit 1"
# Where no write can be refused, one at full speed would cross so small a reserve in two milliseconds.
SLOW_WRITER = """import os, sys, time
fd = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
while os.write(fd, bytes(1 << 16)): time.sleep(0.02)"""


def on_small_disk(project, directory, script, options="size=24m"):
    """The result, and the bytes and inodes that were then free."""
    directory.mkdir(exist_ok=True)
    script = f"cd {project.workspace}\n{textwrap.dedent(script)}\necho; stat -f -c '%a %S %d' {directory}"
    result = on_altered_host(project, f"tmpfs('{directory}', 'mode=700,{options}')", "sh", "-c", script)
    assert "Traceback" not in result.stderr, result.stderr
    result.stdout, _, figures = result.stdout.rstrip().rpartition("\n")
    blocks, size, inodes = map(int, figures.split())
    return result, blocks * size, inodes


@pytest.mark.thorough
@pytest.mark.parametrize("flags", ["", "--fork"])
@pytest.mark.parametrize(
    "work",
    [
        pytest.param("cat /dev/zero > big", marks=refusing_writes),
        "fallocate -l 20M big",
        "i=0; while fallocate -l 1M f$((i += 1)); do :; done; exit 1",
    ],
    ids=["write", "fallocate", "many fallocates"],
)
def test_writes_stop_at_the_reserve_of_free_bytes(ordinary_project, flags, work):
    project = ordinary_project
    disk = project.state if flags else project.workspace
    result, free, _ = on_small_disk(project, disk, f"chio-run {flags} -- sh -c '{work}'; echo $?; chioctl verify")
    assert result.stdout.startswith("1\nok"), result.stderr
    assert f"{REFUSED} and inodes free on the disk that holds {disk}" in result.stderr
    assert free > 11 * MIB


@pytest.mark.thorough
@pytest.mark.parametrize("flags", ["", "--fork"])
def test_new_files_stop_at_the_reserve_of_free_inodes(project, flags):
    disk = project.state if flags else project.workspace
    script = f"chio-run {flags} -- sh -c '{EMPTY_FILES}'"
    result, _, inodes = on_small_disk(project, disk, script, "nr_inodes=600")
    assert REFUSED in result.stderr
    assert 240 < int(result.stdout) <= 256
    assert inodes > 240


@pytest.mark.thorough
@refusing_writes
def test_a_disk_mounted_inside_the_workspace_has_its_own(project):
    script = "chio-run -- sh -c 'cat /dev/zero > inner/big; head -c 30M /dev/zero > outer'; echo $?"
    result, free, _ = on_small_disk(project, project.workspace / "inner", script)
    assert (result.stdout, free > 11 * MIB) == ("0\n", True), result.stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    "work",
    [
        "echo >> directory/big",
        "chmod 600 directory/big",
        "mv directory/big new",
        "ln directory/big new",
        "mv directory new",
    ],
)
@pytest.mark.only_on("namespaces", "a fork that is a copy needs room for the whole project")
def test_a_copy_up_that_would_not_fit_is_refused(project, work):
    project.write("directory/big", b"x" * (18 * MIB))
    script = f"chio-run --fork -- sh -c '{work} || echo refused; rm directory/big && echo removed'"
    result, free, _ = on_small_disk(project, project.state, script)
    assert (result.stdout.split(), REFUSED in result.stderr) == (["refused", "removed"], True), result.stderr
    assert free > 20 * MIB


@pytest.mark.only_on("namespaces", "a fork that is a copy needs room for the whole project")
def test_the_originals_of_a_fork_stop_at_the_reserve(project):
    for name in "abcd":
        project.write(name, b"x" * (5 * MIB))
    result, free, _ = on_small_disk(project, project.state, "chio-run --fork -- rm a b c d")
    assert (REFUSED in result.stderr, free > 11 * MIB) == (True, True), result.stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    "work",
    [
        "while head -c 256K /dev/zero >> ~/big; do sleep 0.01; done",
        "fallocate -l 21M ~/big || while head -c 256K /dev/zero >> ~/big; do sleep 0.01; done",
    ],
    ids=["write", "fallocate"],
)
def test_a_kept_home_ends_the_run(each_user, work):
    script = f"chio-run --home kept -- sh -c '{work}'; echo $?; chioctl verify"
    result, free, _ = on_small_disk(each_user, each_user.state, script)
    assert (result.stdout[:6], ENDED in result.stderr) == ("137\nok", True), result.stderr
    assert free > 3 * MIB


@pytest.mark.only_on("seccomp", "over FUSE the writes are refused")
def test_writes_that_have_no_receipt_end_the_run(project):
    result, free, _ = on_small_disk(project, project.workspace, f'chio-run -- python -c "{SLOW_WRITER}" big; echo $?')
    assert (result.stdout, f"{ENDED} and inodes free on the disk that holds {project.workspace}" in result.stderr) == (
        "137\n",
        True,
    )
    assert free > 3 * MIB


@pytest.mark.thorough
@pytest.mark.only_on("seccomp", "over FUSE the writes are refused")
def test_a_disk_near_its_reserve_is_watched_between_ticks(project):
    with_blind_ticks = """
        from unittest import mock
        from chio_sandbox.cli.start import main
        from chio_sandbox.confine.seccomp.dispatcher import Dispatcher
        from chio_sandbox.confine.seccomp.writers import Writers

        Dispatcher.tick = mock.patch.object(Writers, "has_filled_a_disk", lambda _: False)(Dispatcher.tick)
        main()
    """
    script = f'{sys.executable} {project.write("../run.py", with_blind_ticks)} -- python -c "{SLOW_WRITER}" big'
    result, free, _ = on_small_disk(project, project.workspace, script)
    assert (ENDED in result.stderr, free > 3 * MIB) == (True, True), result.stderr


@pytest.mark.thorough
def test_receipts_end_the_run(project):
    script = "chio-run -- sh -c 'while :; do : > file; done'; echo $?; chioctl verify"
    result, free, _ = on_small_disk(project, project.state, script, "size=4m")
    assert (result.stdout[:6], ENDED in result.stderr) == ("137\nok", True), result.stderr
    assert free > MIB / 4


@pytest.mark.thorough
def test_output_that_goes_to_a_file_ends_the_run(project):
    disk = project.top / "output"
    script = f"chio-run -- sh -c 'while head -c 256K /dev/zero; do sleep 0.02; done' > {disk}/log; echo $?"
    result, free, _ = on_small_disk(project, disk, script)
    assert (result.stdout, free > 3 * MIB) == ("137\n", True), result.stderr
    assert f"{ENDED} and inodes free on the disk that holds {disk}/log" in result.stderr


@pytest.mark.thorough
def test_sub_workers_can_not_halve_the_reserve_without_end(project):
    fill = "dd if=/dev/zero of=big$i bs=64K" if BACKEND == "namespaces" else f'python -c "{SLOW_WRITER}" big$i'
    work = f"for i in 1 2 3 4 5 6; do chio-run -- {fill}; done"
    result, free, _ = on_small_disk(project, project.workspace, f"chio-run --delegable -- sh -c '{work}'; echo $?")
    assert (result.stdout, ENDED in result.stderr, free > 2 * MIB) == ("137\n", True, True), result.stderr


@refusing_writes
def test_a_worker_can_go_on_by_freeing_space(project):
    work = "cat /dev/zero > big; fallocate -p -l 2M big && echo a > a && rm big && head -c 8M /dev/zero > b"
    result, _, _ = on_small_disk(project, project.workspace, f"chio-run -- sh -c '{work}'; echo $?")
    assert result.stdout == "0\n", result.stderr


@pytest.mark.thorough
def test_small_work_fits_on_a_disk_that_was_nearly_full(project):
    script = """
        chio-run -q -- true; head -c 22M /dev/zero > $CHIO_HOME/filling
        for i in 1 2 3; do chio-run --fork -- sh -c 'mkdir new && head -c 50K /dev/zero > new/file'; echo $?; done
    """
    result, _, _ = on_small_disk(project, project.state, script)
    assert (result.stdout.split(), "to keep" in result.stderr) == (["0"] * 3, False), result.stderr


@pytest.mark.thorough
@refusing_writes
def test_only_trusted_settings_lower_the_reserve(project):
    work = "-- sh -c 'head -c 20M /dev/zero > inner/big'; echo $?"
    project.write("chio.toml", '[limits]\nreserve = "1M"')
    trusted = " ".join(map(str, limits(project, reserve="1M")))
    script = f"chio-run {work}; rm inner/big; chio-run {trusted} {work}"
    result, _, _ = on_small_disk(project, project.workspace / "inner", script)
    assert result.stdout.split() == ["1", "0"], result.stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    "fill",
    ["cat /dev/zero >> $CHIO_HOME/filling", "while true > $CHIO_HOME/f$((i += 1)); do :; done"],
    ids=["bytes", "inodes"],
)
def test_revoking_and_cleaning_work_on_a_disk_that_something_else_filled(ordinary_project, fill):
    project = ordinary_project
    script = f"""
        chioctl grant --to x --out ../grant.json >&2
        chio-run -q --fork -- mkdir -p a/b/c; chio-run -q --fork -- touch kept
        for command in 'revoke ../grant.json' grants 'discard last' 'gc --older-than 0 --unapplied'; do
            {fill}
            chio-run -- true
            {fill}
            chioctl $command >&2; echo $?
        done
        chioctl grants --all --json | grep -c revoked; find $CHIO_HOME/forks $CHIO_HOME/runs -mindepth 1 >&2
        ls $CHIO_HOME/forks $CHIO_HOME/runs | wc -l
    """
    result, _, _ = on_small_disk(project, project.state, script, "size=8m,nr_inodes=200")
    assert result.stdout.split() == ["0", "0", "0", "0", "1", "3"], result.stderr


def test_gc_removes_more_runs_than_one_transaction_has_room_for(project):
    filling = project.write(
        "../fill.py",
        """
        import os
        from chio_sandbox.store.interfaces import RunStatus
        from chio_sandbox.store.state_dir import StateDir
        from chio_sandbox.store.store import Store

        with Store(StateDir.from_environment(os.environ)) as store, store._database.transaction():
            for run in map(str, range(600)):
                store.runs.begin(RunStatus(run, "agent", "grant", 0, command="x" * 3000))
                with open(store.directory.log(run), "w") as log:
                    log.write("x" * 8000)
        """,
    )
    script = f"python {filling}; cat /dev/zero > $CHIO_HOME/filling; chioctl gc --older-than 0 | tail -1"
    result, _, _ = on_small_disk(project, project.state, script, "size=12m")
    assert result.stdout.startswith("removed 600 runs"), result.stderr


def test_the_plan_states_the_reserve(project):
    assert "reserve of 3G" in ok(project.run("--plan", *limits(project, reserve="3G"), "--", "true")).stdout
