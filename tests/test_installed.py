"""The product as a user gets it: built, installed elsewhere, and run with no checkout in reach."""

import json
import shutil
import subprocess
import sys

import pytest

from support.project import REPOSITORY, ok

pytestmark = pytest.mark.timeout(600)


def call(*command, cwd=None):
    return ok(subprocess.run(command, cwd=cwd, capture_output=True, text=True)).stdout


def snapshot(folder):
    """A repository with the checkout's files as they are now, committed or not."""
    for name in call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY).split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    call("git", "init", "-q", cwd=folder)
    call("git", "add", "--force", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    call("git", *identity, "commit", "-qm", "Snapshot", cwd=folder)
    return folder


def installed(venv):
    files = (*venv.glob("lib/*/site-packages/chio_sandbox/**/*"), *venv.glob("bin/chio*"))
    return {file: file.read_bytes() for file in files if file.is_file()}


def test_an_installed_copy_runs_the_quickstart(project):
    """One virtualenv serves both origins, since most of the time goes to the dependencies."""
    source, venv = snapshot(project.top / "source"), project.top / "venv"
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(*pip, "install", "--no-compile", f"git+{source.as_uri()}", "pytest")
    from_git = installed(venv)
    call(*pip, "uninstall", "--yes", "chio-sandbox")
    call(sys.executable, "-m", "build", "--outdir", project.top / "dist", source)  # by way of the sdist
    call(*pip, "install", "--no-compile", "--no-deps", *(project.top / "dist").glob("*.whl"))
    assert installed(venv) == from_git
    shutil.rmtree(source)
    (bundled,) = venv.glob("lib/*/site-packages/chio_sandbox/_bundled/fixtures/quickstart")
    shutil.copytree(bundled, project.top / "quickstart")
    there = {"cwd": project.top / "quickstart/project", "env": {"PATH": f"{venv}/bin:/usr/bin:/bin"}}

    run = project.native("chio-run", "--runner", "pytest", **there)
    demo = ok(project.native("python", bundled.with_name("demo.py"), project.top / "demo", **there))

    assert "1 failed, 2 passed" in run.stdout
    assert "3 passed" in demo.stdout
    assert "1 refused" in run.stderr
    assert "refused read /secrets/.env: outside the grant" in run.stderr
    assert "whole and untouched" in ok(project.native("chioctl", "verify", **there)).stdout
    probed = ok(project.native("chioctl", "selftest", "--json", "environment", **there))
    assert {json.loads(line)["status"] for line in probed.stdout.splitlines()} == {"held"}
