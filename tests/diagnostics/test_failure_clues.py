"""A failed run names the causes that leave no receipt, and every remedy that it prints is tried."""

import errno
import os
import socket
import sys

import pytest

from chio_sandbox.diagnostics.summary.advice import Advice, Doubt
from chio_sandbox.diagnostics.summary.mentions import Mentions
from support.cures import printed_flags
from support.launching import CHIO_RUN, on_altered_host
from support.project import needs_namespaces, ok

ODD = os.fsdecode(b"a \x1b[2J\n'\xff\xe2\x80\xae")
HAS_ATTRIBUTES_IN_TMPFS = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 6)


def summary_of(result):
    assert result.returncode not in (0, 125), result.stderr
    return "".join(line for line in result.stderr.splitlines(keepends=True) if line.startswith("chio-run: "))


def in_home(project, files):
    for name, content in files.items():
        project.write(project.home / name, content)


def test_what_is_missed_in_the_home_is_named_with_flags_that_show_it(each_user):
    in_home(each_user, {".m2/repository/a/a.jar": "1", ".m2/settings.xml": "<password>hunter</password>"})
    in_home(each_user, {".config/app/a": "2", ".config/app/b": "3", ".config/unasked/a": "", ".toolrc": "4"})
    each_user.write("build", "cd; cat .m2/repository/a/a.jar .config/app/a .config/app/b .toolrc; test -e .absent")
    # Before Linux 6.6 the look-ups are not heard, and only the complaints tell.
    script = "sh build 2> /dev/null" if HAS_ATTRIBUTES_IN_TMPFS else "cat ~/.m2/repository/a/a.jar ~/.toolrc"
    script = f"{script}; {'' if HAS_ATTRIBUTES_IN_TMPFS else 'cat ~/.config/app/a; '}false"
    flags = printed_flags(summary_of(each_user.sh(script)))
    assert set(flags) == {"--runtime", *(f"{each_user.home}/{n}" for n in (".m2/repository", ".config/app", ".toolrc"))}
    again = each_user.sh("sh build; ls ~/.m2; false", *flags)
    assert again.stdout == "1234repository\n"
    assert "only the host has" not in again.stderr


@pytest.mark.parametrize("how", ["kept home", "old Linux"])
def test_error_output_gives_the_flags_where_lookups_are_not_recorded(project, how):
    in_home(project, {".tool/data/a": "1", ".tool/data/b": "2"})
    project.write("build", "cat ~/.tool/data/a && cat ~/.tool/data/b")

    def run(*flags):
        if how == "kept home":
            return project.sh("sh build", "--home", "kept", *flags)
        setup = f"fail_call('setxattr', {errno.EOPNOTSUPP})"
        return on_altered_host(project, setup, CHIO_RUN, *flags, "--", "sh", "build")

    assert ok(run(*printed_flags(summary_of(run())))).stdout == "12"


def test_a_program_can_write_in_the_directory_that_the_cure_shows(each_user):
    in_home(each_user, {".cache/app/index": "1"})
    each_user.write("build", "cat ~/.cache/app/index && cd ~/.cache/app && echo 2 >> index && touch lock && cat index")
    assert ok(each_user.sh("sh build", *printed_flags(summary_of(each_user.sh("sh build"))))).stdout == "112\n"
    assert [file.read_text() for file in (each_user.home / ".cache/app").iterdir()] == ["1"]


def test_the_directories_that_a_home_starts_with_yield_to_the_hosts(project):
    in_home(project, {".config/a": "1", ".local/share/b": "2"})
    flags = ("-r", project.home / ".config", "--runtime", project.home / ".local")
    assert ok(project.sh("cat ~/.config/a ~/.local/share/b; mkdir ~/a; mv ~/a ~/.cache", *flags)).stdout == "12"


def test_a_file_in_the_hosts_tmp_is_named(project, project_in_tmp):
    project_in_tmp.top.chmod(0o755)
    project.write("build", f"cat '{project_in_tmp.write('my data', 'x')}'")
    assert ok(project.sh("sh build", *printed_flags(summary_of(project.sh("sh build"))))).stdout == "x"


def test_a_run_that_succeeds_or_misses_nothing_says_nothing(project):
    in_home(project, {".toolrc": ""})
    assert len(ok(project.sh("cat ~/.toolrc 2> /dev/null; true")).stderr.splitlines()) == 1
    assert len(summary_of(project.sh("cat ~/.absent /etc/absent /tmp/absent-anywhere")).splitlines()) == 1


def test_the_worker_is_told_the_same_whether_the_host_has_a_name_or_not(project):
    script = "cd; stat .toolrc .config/app; ls -A . .config; mkdir .toolrc .config/app && echo made"
    without = project.sh(f"exec 2>&1; {script}").stdout
    in_home(project, {".toolrc": "", ".config/app/a": ""})
    assert project.sh(f"exec 2>&1; {script}").stdout == without
    assert without.endswith("made\n")


def test_a_coordinator_is_not_told_what_the_host_has(project):
    in_home(project, {".toolrc": ""})
    program = project.write("../home/.hidden/tool", "#!/bin/sh\n", mode=0o755)
    inner = str(program).replace(str(project.home), "$top")
    script = f"top={project.home}; exec 2>&1; for name in {inner} {inner}2; do chio-run -- $name; done"
    said = project.sh(f"{script}; chio-run -- sh -c 'test -e ~/.toolrc'", "--delegable").stdout.splitlines()
    present, absent = (line.partition("/.hidden/")[2].partition(":")[2] for line in said)
    assert present == absent and "command not found" in present


def test_no_worker_can_have_a_secret_advised(project):
    secrets = {
        ".ssh/id_ed25519": "key",
        ".config/forge/hosts.yml": "oauth_token: hunter",
        ".tool/deep/er/login": "password=hunter",
        ".bash_history": "ls",
        ".closed/notes": "plain",
        "lib/.env": "A=1",
    }
    in_home(project, secrets)
    (project.home / ".closed").chmod(0o700)
    (project.home / ".innocent").symlink_to(".ssh")
    project.write("../vault/.env", "A=1")
    names = " ".join((*secrets, ".innocent/id_ed25519"))
    script = f"for top in ~ {project.home}; do for name in {names}; do cat $top/$name; done; done; cat /vault/.env"
    said = summary_of(project.sh(script, "--resource", "/vault=../vault"))
    assert said.count("no flag is advised") == 9
    assert " -r " not in said and " --" not in said


def test_names_that_a_worker_chooses_stay_text(project):
    needs_namespaces("or the host refuses one before we hear of it")
    in_home(project, {f".{ODD}/a": "x"})
    source = """
        import ctypes, os
        libc = ctypes.CDLL(None)
        libc.prctl(15, b"\\x1b[2J\\n\\x9b")
        libc.unshare(0x10000000)
        os.close(2)
        print(open(os.path.expanduser(f"~/.{os.environ['ODD']}/a")).read())
    """
    failed = project.python(source, "--env", f"ODD={ODD}")
    assert all(line.isprintable() and line.startswith("chio-run: ") for line in failed.stderr.split("\n")[:-1])
    assert r"inner sandbox to \x1b[2J\n\x9b;" in failed.stderr
    if HAS_ATTRIBUTES_IN_TMPFS:
        assert ok(project.python(source, "--env", f"ODD={ODD}", *printed_flags(failed.stderr))).stdout == "x\n"


def test_a_refused_namespace_is_named(each_user):
    needs_namespaces("or the host refuses one before we hear of it")
    failed = each_user.sh("unshare --user true")
    assert "Operation not permitted" in failed.stderr
    assert "refused a namespace or other inner sandbox to unshare; no flag permits one" in summary_of(failed)


@pytest.mark.only_on("namespaces", "the other can't start without the listener")
def test_namespaces_are_refused_too_where_the_host_has_taken_the_listener(project):
    source = """
        import ctypes, os, sys
        rules = ctypes.CDLL("libseccomp.so.2")
        rules.seccomp_init.restype = ctypes.c_void_p
        context = ctypes.c_void_p(rules.seccomp_init(0x7FFF0000))
        assert not rules.seccomp_rule_add(context, 0x7FC00000, rules.seccomp_syscall_resolve_name(b"acct"), 0)
        assert not rules.seccomp_load(context) and rules.seccomp_notify_fd(context) > 0
        sys.exit(os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:]))
    """
    failed = project.native(sys.executable, project.write("host.py", source), CHIO_RUN, "--", "unshare", "-U", "true")
    assert failed.returncode == 1 and "unshare failed: Operation not permitted" in failed.stderr
    assert "programs that it started have no receipts" in failed.stderr


CLIENT = "import socket; socket.socket(socket.AF_UNIX).connect({!r})"


@pytest.mark.parametrize("place", ["db.sock", "../db.sock", "../home/.db/socket"])
def test_a_hosts_socket_is_named(project, place, monkeypatch):
    path = project.write(place)
    path.unlink()
    monkeypatch.chdir(path.parent)  # an address holds only 108 bytes
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path.name)
        server.listen()
        inside = str(path).replace(str(project.home), "/home/chio-worker") if "home" in place else place
        said = summary_of(project.python("import os; os.listdir(); " + CLIENT.format(inside)))
    [line] = said.splitlines()[1:]
    assert line.endswith(f"permit with --net unix:{path}")


def test_a_server_in_the_same_run_works_and_is_not_blamed(project):
    source = f"""
        import os, socket, time
        (server := socket.socket(socket.AF_UNIX)).bind("db.sock")
        server.listen()
        time.sleep(1.1)  # so that Linux looks the name up
        {CLIENT.format("db.sock")}
        raise SystemExit("connected")
    """
    failed = project.python(source)
    assert "connected" in failed.stderr and len(summary_of(failed).splitlines()) == 1


def test_a_hosts_port_is_named_with_the_flag_that_forwards_it(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        project.write("client.py", f"import socket\nsocket.create_connection(('127.0.0.1', {port}))")
        flags = printed_flags(summary_of(project.run("--", sys.executable, "client.py")))
        assert flags == ["--net", f"localhost:{port}"]
        ok(project.run(*flags, "--", sys.executable, "client.py"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("sed -i s/a/b/ src/a.py", ["--allow", "/workspace:read"]),
        ("rmdir $(mktemp -d -p src)", ["--allow", "/workspace:read"]),
        ("echo > src/lock.$$$(date +%N)", ["--allow", "/workspace:read"]),
        ("sed -i s/a/b/ ../data/table", ["-w", "../data/table"]),
    ],
)
def test_a_cure_names_no_temporary_file(project, script, flags):
    project.write("src/a.py", "a")
    project.write("../data/table", "a")
    ok(project.sh(script, *flags, *printed_flags(summary_of(project.sh(script, *flags)))))


def test_a_temporary_file_in_the_home_directory_gets_no_flag(project):
    said = summary_of(project.sh(f"mktemp -p {project.home}"))
    assert said.endswith(f"no flag permits new names in {project.home}; have the command write elsewhere\n")


@pytest.mark.parametrize(
    ("file", "content", "asked", "is_doubted"),
    [
        (".app/settings.json", '{"colour": "blue"}', ".app", False),
        (".app/settings.json", '{"api_key": "hunter"}', ".app", True),
        (".app/Cookies", "", ".app", True),
        (".app/id", "3d1219c7c4c5404aaa1f6d2a48adfda4", ".app", True),
        (".aws/notes", "", ".aws/notes", True),
        ("lib/src/token.py", "password = read()", "lib", False),
        ("lib/node_modules/a/test.key", "", "lib", False),
        ("lib/.cargo/config.toml", "[build]", "lib", False),
        (".cache/pip/http/a", "", ".cache/pip/http/a", True),
        ("lib/a/b/server.key", "", "lib", True),
        ("lib/.git/config", "url = https://a:hunter@forge.invalid", "lib", True),
    ],
)
def test_advice_flags_a_path_that_may_hold_a_credential(project, file, content, asked, is_doubted):
    path = project.write(project.home / file, content)
    doubt = Advice(str(project.home), str(project.workspace)).doubt_about(f"{project.home}/{asked}")
    assert doubt == (Doubt(str(path)) if is_doubted else None)


def test_a_programs_directory_that_is_too_large_to_search_is_doubted(project):
    (directory := project.home / ".app").mkdir()
    for number in range(2001):
        (directory / str(number)).touch()
    assert Advice(str(project.home), str(project.workspace)).doubt_about(str(directory)) == Doubt(None)


def test_paths_are_read_from_complaints_alone():
    output = (
        b"wrote /tmp/fine\n"
        b"\x1b[31mError: ENOENT: no such file or directory, open '/tmp/my file'\x1b[0m\n"
        b"Cannot connect to the daemon at unix:///var/run/d.sock. Is it running?\n"
        b"Executable doesn't exist at ~/.cache/a/b\n"
    )
    found = list(Mentions(["tool", "--in=/tmp/x"], [output]).paths("/h"))
    assert found[:3] == ["/h/.cache/a/b", "/var/run/d.sock", "/tmp/my file"]
    assert found[-1] == "/tmp/x" and "/tmp/fine" not in found
