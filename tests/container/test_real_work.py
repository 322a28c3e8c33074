"""Everyday work in one run, with nothing from a network. It uses the Python that runs the tests."""

import json
import shutil
import sys
import tarfile
import zipfile

import pytest

from support.project import missing, ok

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(600)]

TESTS = """
    import http.server, os, pathlib, sqlite3, threading, urllib.request

    def test_a_port():
        with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
            threading.Thread(target=server.handle_request).start()
            with urllib.request.urlopen(f"http://localhost:{server.server_port}/hello.c") as reply:
                assert b"main" in reply.read()

    def test_private_places(tmp_path):
        sqlite3.connect(tmp_path / "db").executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (c)")
        pathlib.Path.home().joinpath("note").write_text(os.environ["PYTEST_XDIST_WORKER"])
"""
SCRIPT = f"""
    set -e
    git init -q . && git add -A && git -c user.name=a -c user.email=a@a.invalid commit -qm first
    git log --format=%s
    make -s hello && ./hello
    "{sys.executable}" -m pip install -q --no-index --no-compile --target libs tiny-1-py3-none-any.whl
    PYTHONPATH=libs "{sys.executable}" -m tiny
    npm ci --offline --silent && node -p 'require("tiny")'
    "{sys.executable}" -m pytest -q -n 2 | tail -n 1 | cut -d' ' -f1,2
"""


def test_git_make_pip_npm_and_pytest_work(project):
    for program in ("cc", "make", "npm"):
        if not shutil.which(program, path=project.env["PATH"]):
            missing(f"{program} is not installed")
    project.write("test_it.py", TESTS)
    project.write("hello.c", '#include <stdio.h>\nint main(void) { puts("from C"); }\n')
    add_a_wheel(project)
    add_a_node_package(project)

    result = ok(project.sh(SCRIPT, timeout=580))

    assert result.stdout.splitlines() == ["first", "from C", "from pip", "from npm", "2 passed"]
    assert ("allow", "open", "/workspace/hello.c") in project.calls()
    assert not (project.home / "note").exists()


def add_a_wheel(project):
    with zipfile.ZipFile(project.workspace / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('from pip')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")


def add_a_node_package(project):
    project.write("../package/index.js", "module.exports = 'from npm'")
    project.write("../package/package.json", json.dumps({"name": "tiny", "version": "1.0.0"}))
    with tarfile.open(project.workspace / "tiny.tgz", "w:gz") as archive:
        archive.add(project.top / "package", "package")
    own = {"dependencies": {"tiny": "file:tiny.tgz"}}
    packages = {"": own, "node_modules/tiny": {"version": "1.0.0", "resolved": "file:tiny.tgz"}}
    project.write("package.json", json.dumps(own))
    project.write("package-lock.json", json.dumps({"lockfileVersion": 3, "packages": packages}))
