"""A profile's `programs`. The probes in fixtures/probes/programs.py try the ways round the list."""

import json
import os
import sys

import pytest

from support.project import BACKEND, BIN, TIMEOUT, ok
from support.settings import one_line

SH = os.path.realpath("/bin/sh")
STARTING = """
import subprocess, sys
def start(*command):
    try:
        return subprocess.run(command, stdout=subprocess.DEVNULL).returncode
    except OSError as error:
        return type(error).__name__
"""
# As if every start had won the race against its receipt, so that only Linux stands in its way.
ADMITTING_ALL = """
from chio_sandbox.supervisor.programs import Programs
Programs._admit = lambda *_: None
from chio_sandbox.cli.start import main; main()
"""


def profiles(project, **lists):
    tables = (f'[profiles.{name}]\ntools = ["fs.*"]\nprograms = {json.dumps(each)}\n' for name, each in lists.items())
    project.write("../home/.config/chio/config.toml", "".join(tables))


def test_listed_programs_and_their_helpers_work_and_a_refusal_has_a_cure(each_user):
    tools = each_user.top / "tools"
    each_user.write("../tools/bin/by-env", "#!/usr/bin/env python3\n", mode=0o755)
    each_user.write("../tools/bin/by-shell", "#!/bin/sh\n", mode=0o755)
    each_user.write("own", "#!/usr/bin/env python3\n", mode=0o755)
    ok(each_user.native("git", "init", "-q"))
    profiles(each_user, reviewer=["python3", "git", "by-env", "by-shell", "pyhton"])
    source = f"""{STARTING}
import msgspec, os
os.makedirs("a/b"); os.rename("a/b", "b")
helper = subprocess.check_output(["git", "--exec-path"], text=True).strip() + "/git-remote-http"
print(start("git", "status"), start(helper), start("{tools}/bin/by-env"), start("chioctl", "whoami"))
print(start("/bin/sh"), start("{tools}/bin/by-shell"), start("./own"))
"""

    result = ok(each_user.python(source, "--profile", "reviewer", "--runtime", tools))

    assert result.stdout.splitlines() == ["0 1 0 0", " ".join(["PermissionError"] * 3)]
    cure = f'permit by adding "{os.path.basename(SH)}" to that profile\'s programs'
    assert f"refused exec {SH}: it is not among the programs of the profile reviewer; {cure}" in result.stderr
    assert f"by-shell: its interpreter {SH} is not listed; {cure}" in result.stderr
    assert "own: it is not among the programs of the profile reviewer; no list permits a file that" in result.stderr
    assert "programs name pyhton, which the read-only runtime lacks" in result.stderr
    launch, *_ = each_user.receipts()
    assert launch["action"]["parameters"]["policy"]["programs"]["reviewer"][:2] == ["python3", "git"]
    denied = [each for each in each_user.receipts("--outcome", "deny") if each["tool_name"] == "exec"]
    assert len(denied) == 3
    assert cure in each_user.ctl("why", f"last:{denied[0]['metadata']['seq']}").stdout


def test_linux_holds_the_list_even_if_every_start_is_admitted(each_user):
    profiles(each_user, reviewer=["python3", "true"])
    source = f"""{STARTING}
import os, shutil
loader = next(line.split()[-1] for line in open("/proc/self/maps") if "/ld-" in line)
for source, copy in (("/bin/sh", "copy"), ("/bin/sh", "/tmp/copy"), (loader, "/tmp/loader")):
    shutil.copy(source, copy)
open("script", "w").write(f"#!{{loader}} /bin/true"); os.chmod("script", 0o755)
def in_memory():
    import ctypes
    if (fd := ctypes.CDLL(None).memfd_create(b"sh", 0)) < 0:
        return "no memfd"
    os.write(fd, open("/bin/sh", "rb").read())
    return start(f"/proc/{{os.getpid()}}/fd/{{fd}}")
print(start("true"), *map(start, ("/bin/sh", "./copy", "/tmp/copy", "./script")), in_memory(), sep=",")
print(start(loader, "/bin/true"), start("/tmp/loader", "/bin/true"), sep=",")
if start("/bin/sh", "-c", ":") and {BACKEND == "namespaces"}:
    import ctypes
    assert ctypes.CDLL(None).memfd_create(b"huge and sealed", 4 | 8) < 0
"""

    def tried(*flags):
        command = (sys.executable, "-P", "-c", ADMITTING_ALL, *flags, "--", sys.executable, "-c", source)
        return [line.split(",") for line in ok(each_user.native(*command)).stdout.splitlines()]

    assert tried() == [["0"] * 6, ["0"] * 2]
    assert tried("--profile", "reviewer") == [
        ["0", *["PermissionError"] * 4, "no memfd" if BACKEND == "namespaces" else "PermissionError"],
        ["OSError" if BACKEND == "namespaces" else "PermissionError", "PermissionError"],
    ]


@pytest.mark.thorough
def test_a_program_in_a_directory_that_takes_changes_cannot_be_overwritten(project):
    tool = project.write("../home/.tool/bin/tool", f"#!{os.path.realpath(sys.executable)}\n", mode=0o755)
    profiles(project, reviewer=["python3", "tool"])
    source = f"{STARTING}\nopen('{tool}.new', 'w'); print(start('{tool}'), flush=True); open('{tool}', 'w')"

    result = project.python(source, "--profile", "reviewer", "--runtime", tool.parents[1])

    assert (result.stdout, "Read-only file system" in result.stderr) == ("0\n", True)


@pytest.mark.thorough
def test_a_sub_worker_has_only_the_programs_of_every_list(project):
    profiles(project, lead=["python3", "true", "ls"], helper=["true", "cat"])
    asking = 'start("chio-run", "--profile", "helper", "--", name) for name in ("true", "ls", "cat")'

    result = project.python(
        f"{STARTING}\nprint(*({asking}), start('chio-run', '--', 'sh'))", "--profile", "lead", "--delegable"
    )

    assert result.stdout == "0 126 126 126\n"
    assert "ls: a profile's programs don't let it start" in result.stderr


@pytest.mark.thorough
def test_an_accounts_list_binds_its_runs_and_one_set_later_stops_every_start(project):
    profiles(project, kid=["python3", "true"])
    source = f"{STARTING}\nwhile sys.stdin.readline(): print(start('true'), start('sh', '-c', ''))"
    with project.start_python(source, "--agent", "kid") as run:
        print(file=run.stdin)
        assert run.stdout.readline() == "0 0\n"
        ok(project.ctl("account", "kid", "--profile", "kid"))
        out, said = run.communicate("\n", timeout=TIMEOUT)

    assert (out, "start a new run" in said) == ("PermissionError PermissionError\n", True)
    assert ok(project.python(source, "--agent", "kid", input="\n")).stdout == "0 PermissionError\n"
    assert "kid: python3, true" in ok(project.ctl("whoami", "--agent", "kid")).stdout


@pytest.mark.parametrize("entry", ["", "bin/tool", "python*", "git, sh", "python3 -m pytest"])
def test_an_entry_that_names_no_program_is_refused(project, entry):
    profiles(project, reviewer=[entry])

    one_line(project.native(BIN / "chio-run", "--plan", "--", "true"), 125, "profiles.reviewer.programs", "full path")
