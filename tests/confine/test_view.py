"""What a worker is, and what it finds around it."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from chio_sandbox.linux import process
from chio_sandbox.planning.toolchains.managers import BUILD_CACHES
from support.launching import CHIO_RUN, descendants, limits, on_altered_host, running, shell, status_of
from support.project import HAS_NAMESPACES, ok


@pytest.mark.only_on("namespaces", "it is about them")
def test_the_worker_is_unprivileged_in_namespaces_of_its_own(each_user):
    uid = each_user.uid or os.geteuid()
    with running(each_user.start_python("import os; print(os.getuid(), os.geteuid()); input()")) as run:
        assert run.stdout.readline().split() == [str(uid)] * 2
        _, init, worker = descendants(run.pid)
        for kind in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
            assert os.readlink(f"/proc/{worker}/ns/{kind}") != os.readlink(f"/proc/{run.pid}/ns/{kind}")
        of_init = 1 << process.WAKE_ALARM | 1 << process.SYS_PTRACE
        for status, kept in ((status_of(init), of_init), (status_of(worker), 0)):
            assert "0" not in status["Uid"] + status["Gid"] + status["Groups"]
            assert {int(status[f"Cap{kind}"][0], 16) for kind in ("Inh", "Bnd", "Amb")} == {0}
            assert int(status["CapPrm"][0], 16) == kept
            assert status["NoNewPrivs"] == ["1"]
        for thread in map(status_of, os.listdir(f"/proc/{init}/task")):
            assert (int(thread["CapPrm"][0], 16) & ~of_init, int(thread["CapBnd"][0], 16)) == (0, 0)
        assert int(status_of(worker)["Seccomp_filters"][0]) == int(status_of("self")["Seccomp_filters"][0]) + 2
        assert sorted(os.listdir(f"/proc/{worker}/fd")) == ["0", "1", "2"]


def test_root_of_an_ordinary_users_namespace_can_run_a_worker(ordinary_project):
    command = (CHIO_RUN, "--", "sh", "-c", "id -u > uid")
    ok(on_altered_host(ordinary_project, "enter_user_namespace(inner_id=0)", *command))
    assert ordinary_project.read("uid") == "0\n"


def test_the_environment_holds_only_what_is_listed_or_asked_for(project):
    caller = {"API_TOKEN": "private", "ASKED": "a b\n\udcff", "TERM": "vt100"}
    caches = {name for program, name in BUILD_CACHES.items() if shutil.which(program, path=project.env["PATH"])}
    flags = ("--env", "ASKED", "--env", "SET=x=y", "--env", "EMPTY=", "--env", "UNSET")
    listed = ok(project.run(*flags, "--", "env", "-0", env=caller)).stdout
    found = dict(entry.split("=", 1) for entry in listed.split("\0")[:-1])
    assert set(found) == {"PATH", "HOME", "PWD", "USER", "LOGNAME", "SHELL", "CHIO_RUN", "LANG", "TERM"} | {
        "ASKED",
        "SET",
        "EMPTY",
        *caches,
    }
    assert (found["ASKED"], found["SET"], found["EMPTY"], found["TERM"]) == (caller["ASKED"], "x=y", "", "vt100")
    assert found["HOME"] != str(project.home)


def test_the_umask_and_ignored_signals_are_the_callers(project):
    report = "sh -c 'umask; ulimit -n; grep -E \"^Sig(Ign|Blk)\" /proc/self/status'"
    result = ok(shell(project, f"umask 027; ulimit -Sn 300; trap '' HUP; {report}; echo; chio-run -- {report}"))
    native, confined = result.stdout.split("\n\n")
    assert confined.strip() == native


def test_scratch_is_private_and_starts_empty(each_user):
    name = each_user.top.name
    script = f"for d in /tmp /var/tmp /dev/shm ~; do test ! -e $d/{name} && echo x > $d/{name} || exit 1; done"
    for _ in range(2):
        ok(each_user.sh(script))
    assert not [
        directory for directory in ("/tmp", "/var/tmp", "/dev/shm", each_user.home) if Path(directory, name).exists()
    ]


@pytest.mark.skipif(not HAS_NAMESPACES, reason="needs namespaces, or scratch space is measured and the run ended")
def test_one_bound_covers_all_scratch(project):
    result = project.sh(
        "head -c 3M /dev/zero > /tmp/a && echo fits && head -c 3M /dev/zero > ~/b", *limits(project, scratch="4M")
    )
    assert (result.returncode, result.stdout) == (1, "fits\n")
    assert "No space left on device" in result.stderr


@pytest.mark.parametrize(("family", "address"), [("AF_INET", "127.0.0.1"), ("AF_INET6", "::1")])
def test_loopback_works_and_is_private(each_user, family, address):
    with socket.create_server((address, 0), family=getattr(socket, family)) as ours:
        source = f"""
            import socket
            port = {ours.getsockname()[1]}  # taken on the host
            server = socket.create_server(({address!r}, port), family=socket.{family})
            socket.create_connection(("localhost", port)).sendall(b"hello")
            print(server.accept()[0].recv(5).decode(), *(name for _, name in socket.if_nameindex()))
        """
        assert ok(each_user.python(source)).stdout.split()[:2] == ["hello", "lo"]


def test_threads_subprocesses_and_multiprocessing_work(each_user):
    each_user.write(
        "main.py",
        """
        import concurrent.futures, getpass, multiprocessing, os, pty, subprocess
        if __name__ == "__main__":
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                print(sum(pool.map(abs, [-1, -2])))
            print(subprocess.check_output(["echo", "3"], text=True).strip())
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(sum(pool.map(abs, [-1, -2])))
            assert os.isatty(pty.openpty()[1]) and getpass.getuser()
        """,
    )
    result = ok(each_user.run("--fail-on-deny", "--", sys.executable, "main.py"))
    assert result.stdout.split() == ["3"] * 5


def test_a_start_in_a_subdirectory_keeps_the_whole_workspace(each_user):
    each_user.write("chio.toml")
    each_user.write("top", "top\n")
    directory = each_user.write("a b/é/file").parent
    result = ok(each_user.sh("pwd; cat ../../top /workspace/top; mv file /workspace/moved", cwd=directory))
    assert result.stdout == f"{directory}\ntop\ntop\n"
    assert (each_user.workspace / "moved").exists()


def test_a_workspace_reached_by_a_link_has_both_names(each_user):
    each_user.write("file", "x")
    link = each_user.top / "link"
    link.symlink_to("workspace")
    script = f"cat file {link}/file {each_user.workspace}/file"
    assert ok(each_user.sh(script, cwd=link, env={"PWD": str(link)})).stdout == "xxx"
    assert ok(each_user.sh(script, "--workspace", link, cwd=each_user.top)).stdout == "xxx"
    assert set(each_user.calls()) == {("allow", "open", "/workspace/file")}


def test_directories_further_above_a_workspace_under_tmp_are_scratch(project_in_tmp):
    deep = project_in_tmp.write("run/project/file").parent

    ok(project_in_tmp.sh("mkdir ../../another-run && ! mkdir ../beside", cwd=deep))

    assert not (project_in_tmp.workspace / "another-run").exists()


def test_a_workspace_under_tmp_is_brokered_with_its_neighbours(project_in_tmp):
    project = project_in_tmp
    project.write("../neighbour")
    ok(project.sh("test ! -e ../neighbour && echo y > file && ! mv file ../beside && echo x > /tmp/scratch"))
    assert {path for path, _, _ in project.denials()} == {f"{project.top}/neighbour", "/workspace/file"}
    assert project.read("file") == "y\n"
    assert not (project.top / "beside").exists()
    assert ("allow", "create", "/workspace/file") in project.calls()


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["/workspace", "/workspace/app", "/usr/src/app", "/dev/shm/app"])
def test_a_workspace_can_lie_where_the_sandbox_has_something_of_its_own(each_user, place):
    stage = each_user.top / "stage"
    stage.mkdir()
    each_user.write("secret/file")
    room = (
        f"add_to_root('workspace', '{stage}')" if place.startswith("/workspace") else f"tmpfs('{Path(place).parent}')"
    )
    setup = (
        f"{room}; os.makedirs('{place}', exist_ok=True); bind('{each_user.workspace}', '{place}'); os.chdir('{place}')"
    )
    each_user.write("out/old")
    flags = ("--allow", "/workspace/out:read,write")
    script = "pwd; echo x > out/file; ! cat secret/file"
    assert ok(on_altered_host(each_user, setup, CHIO_RUN, *flags, "--", "sh", "-c", script)).stdout == f"{place}\n"
    assert each_user.read("out/file") == "x\n"
    calls = each_user.calls()
    assert ("allow", "create", "/workspace/out/file") in calls
    assert {path for verdict, _, path in calls if verdict == "deny"} == {"/workspace/secret"}


@pytest.mark.thorough
def test_a_named_home_is_kept_for_its_workspace_alone(each_user):
    other = each_user.write("../other/file").parent
    ok(each_user.sh("mkdir -m 700 ~/.tool && echo kept > ~/.tool/state", "--home", "a"))
    read = "cat ~/.tool/state 2> /dev/null || echo absent"
    assert ok(each_user.sh(read, "--home", "a")).stdout == "kept\n"
    assert ok(each_user.sh(read, "--home", "b")).stdout == "absent\n"
    assert ok(each_user.sh(read, "--home", "a", cwd=other)).stdout == "absent\n"
    assert not list(each_user.home.iterdir())


def test_a_path_granted_in_the_callers_home_is_found_under_the_workers(project):
    data = project.write("../home/data/file", "x").parent
    assert ok(project.sh("cat ~/data/file", "-r", data)).stdout == "x"


def test_the_launch_receipt_names_variables_but_holds_no_value(project):
    ok(project.run("--env", "TOKEN", "--", "true", env={"TOKEN": "not-for-the-log"}))
    launch = project.receipts()[0]
    assert "TOKEN" in launch["action"]["parameters"]["variables"]
    assert "not-for-the-log" not in json.dumps(launch)
