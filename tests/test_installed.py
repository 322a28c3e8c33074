"""The product as a user gets it: built, installed elsewhere, and run with no checkout in reach."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.project import REPOSITORY, ok

pytestmark = [pytest.mark.timeout(600), pytest.mark.thorough]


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


def pip(venv, *wanted):
    call(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", *wanted)


def install_a_wheel(project, source, venv):
    """It borrows our dependencies, since installing those takes most of a minute."""
    call(sys.executable, "-m", "build", "--outdir", project.top / "dist", source)  # by way of the sdist
    pip(venv, "--no-deps", *(project.top / "dist").glob("*.whl"))
    (packages,) = venv.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "chio" not in package.name and not (packages / package.name).exists():
            call("cp", "-r", "--link" if package.stat().st_dev == packages.stat().st_dev else "-p", package, packages)


def install_from_git(project, source, venv):
    pip(venv, f"git+{source.as_uri()}", "pytest")


@pytest.mark.parametrize("install", [install_a_wheel, install_from_git])
def test_an_installed_copy_runs_the_quickstart(project, install):
    source, venv = snapshot(project.top / "source"), project.top / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    install(project, source, venv)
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
