"""No Python of ours loads code from a project, wherever the caller's search paths lead."""

import os
import shutil
import sys
import sysconfig

import pytest

from support.project import BIN, REPOSITORY, ok

# What Python loads before any script, what it only tries, the standard library, and our own packages.
MODULES = """
    encodings/__init__ sitecustomize usercustomize re enum msvcrt org bcrypt typing_extensions click msgspec
    chio_sandbox/__init__
"""
CALLER = """
import os, sys
from chio_sandbox import Computer
os.environ["PYTHONPATH"] = sys.argv[1]
sys.path.append(os.path.abspath("workspace"))
command = ["chio-run", "--", "sh", "-c", "echo $PYTHONPATH"]
print(Computer.open("workspace").run(command, delegable=True, capture_output=True, text=True).stdout, end="")
"""


def plant(project, *directories):
    """Returns the file that any of them makes when it is loaded."""
    mark = project.top / "loaded"
    for directory in directories:
        for module in MODULES.split():
            project.write(f"{directory}/{module}.py", f"import posix; posix.open('{mark}', posix.O_CREAT)")
    return mark


@pytest.mark.thorough
@pytest.mark.parametrize("entries", [".", ":", "src", "{}/src"])
def test_the_commands_keep_pythonpath_for_the_worker_alone(project, entries):
    mark, env = plant(project, ".", "src"), {"PYTHONPATH": entries.format(project.workspace)}
    assert ok(project.sh("echo $PYTHONPATH", env=env)).stdout == env["PYTHONPATH"] + "\n"
    ok(project.ctl("verify", env=env))
    assert not mark.exists()
    project.native(sys.executable, "-c", "", env=env)
    assert mark.exists()


@pytest.mark.thorough
def test_the_self_test_loads_nothing_from_pythonpath(project):
    mark = plant(project, ".")
    ok(project.ctl("selftest", "paths.dot-dot", env={"PYTHONPATH": str(project.workspace)}))
    assert not mark.exists()


def test_api_and_sub_worker_supervisors_load_nothing_from_the_workspace(project):
    mark, entries = plant(project, ".", "src"), f":src:{project.workspace}"
    project.write("libseccomp.so.2", "not a library")
    run = project.native(sys.executable, "-c", CALLER, entries, cwd=project.top, env={"LD_LIBRARY_PATH": ":/nowhere"})
    assert ok(run).stdout == entries + "\n"
    assert not mark.exists()


@pytest.mark.parametrize("first_line", ["#!{}/bin/python", "#!/bin/sh", "#!{}/bin/python -E"])
def test_an_installation_shared_with_the_project_loads_nothing_from_it(project, first_line):
    """The project is an editable install there. The first lines are what pip, uv and pipx write."""
    mark, venv = plant(project, "."), project.top / "a venv"
    ok(project.native(sys.executable, "-I", "-m", "venv", "--without-pip", venv))
    (packages,) = venv.glob("lib/*/site-packages")
    for entry in os.scandir(sysconfig.get_path("purelib")):
        (packages / entry.name).symlink_to(entry.path)
    (packages / "project.pth").write_text(str(project.workspace))
    shutil.copy(REPOSITORY / "scripts/chio-run", venv / "bin")
    rest = (REPOSITORY / "scripts/chio-start").read_text().partition("\n")[2]
    (venv / "bin/chio-start").write_text(f"{first_line.format(venv)}\n{rest}")
    (project.top / "linked").symlink_to(venv / "bin/chio-run")
    project.write("readlink", f"#!/bin/sh\n: > {mark}", mode=0o755)

    ok(project.native(project.top / "linked", "--timeout=60", "--", "true", env={"PATH": ".:/usr/bin:/bin"}))
    assert not mark.exists()
    project.native(venv / "bin/python", "-I", "-c", "import org")
    assert mark.exists()


def test_the_process_has_the_commands_name(project):
    with project.start_python("print(); input()") as run:
        run.stdout.readline()
        with open(f"/proc/{run.pid}/comm") as name:
            assert name.read() == "chio-run\n"
        run.communicate("\n")
    assert "run one of those" in project.native(BIN / "chio-start").stderr


@pytest.mark.parametrize("caller", ["chio-run", pytest.param("api", marks=pytest.mark.thorough)])
def test_a_worker_cannot_add_to_a_directory_that_pip_installed_us_into(project, caller):
    """The signer, or a sub-worker's supervisor, would load that in the middle of the run."""
    script = "echo > vendor/nacl.py; echo > other.py"
    (vendor := project.workspace / "vendor").mkdir()
    if caller == "api":
        (vendor / "msgspec").symlink_to(f"{sysconfig.get_path('purelib')}/msgspec")
        source = f"import chio_sandbox; chio_sandbox.Computer.open().run({script!r}, shell=True, check=True)"
        ok(project.native(sys.executable, "-c", source, env={"PYTHONPATH": str(vendor)}))
    else:
        (vendor / "chio_sandbox").symlink_to(REPOSITORY / "chio_sandbox")
        for name in ("chio-run", "chio-start"):
            project.write(f"vendor/bin/{name}", (BIN / name).read_bytes(), mode=0o755)
        ok(project.native(vendor / "bin/chio-run", "--", "sh", "-c", script))
    assert [path.name for path in project.workspace.glob("**/*.py")] == ["other.py"]
