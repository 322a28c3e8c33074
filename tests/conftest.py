import contextlib
import os
import shutil
import signal
import stat
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from chio_sandbox import Computer
from support.postgres import Server
from support.project import BACKEND, HAS_NAMESPACES, IS_THOROUGH, ORDINARY_UID, OUR_CODE, Project, needs_namespaces

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200 if IS_THOROUGH else 40
)
settings.load_profile("seeded")
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a script's background; our children would inherit that
    signal.signal(signal.SIGINT, signal.default_int_handler)

SLOWEST = ("test_installed.py", "test_selftest.py", "test_faults.py")
# What these directories test lies above the launcher and the broker, which are where root differs.
ALIKE_FOR_ROOT = "admin api caches cli config diagnostics git guards policy quarantine runs toolchains".split()  # noqa: SIM905


def pytest_collection_modifyitems(config, items):
    if not IS_THOROUGH:
        left_out = [item for item in items if _is_thorough(item)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not _is_thorough(item)]
    items.sort(key=lambda item: item.path.name not in SLOWEST)  # started last, they would leave cores idle


def pytest_runtest_setup(item):
    for mark in item.iter_markers("only_on"):
        backend, reason = mark.args
        if backend != BACKEND:
            pytest.skip(f"needs the {backend} back end: {reason}")


def _is_thorough(item):
    as_root = hasattr(item, "callspec") and item.callspec.params.get("each_user") == "root"
    return bool(item.get_closest_marker("thorough")) or (as_root and item.path.parent.name in ALIKE_FOR_ROOT)


@contextlib.contextmanager
def _project(uid=None, parent=None):
    # Not under /tmp by default: a worker has its own, so names beside the workspace would never reach the broker.
    if uid and not HAS_NAMESPACES:  # so as_user.py can't open root's home
        if not all(above.stat().st_mode & stat.S_IXOTH for each in OUR_CODE for above in Path(each).parents):
            needs_namespaces("to show an ordinary user the code in a closed directory")
        parent = Path("/home")
    parent = parent or Path.home() / ".cache"
    parent.mkdir(exist_ok=True)
    top = os.path.realpath(tempfile.mkdtemp(prefix="chio-test-", dir=parent))
    try:
        yield Project(top, uid)
    finally:
        subprocess.run(["chmod", "-R", "u+rwX", top], check=False, capture_output=True)
        shutil.rmtree(top)


@pytest.fixture
def project():
    """Runs as whoever runs the tests."""
    with _project() as made:
        yield made


@pytest.fixture
def ordinary_project():
    """Never runs as root."""
    with _project(ORDINARY_UID if os.geteuid() == 0 else None) as made:
        yield made


@pytest.fixture(params=["root", "ordinary"] if os.geteuid() == 0 else ["ordinary"])
def each_user(request):
    """Runs as root and as an ordinary user, as far as whoever runs the tests can be both."""
    return request.getfixturevalue("project" if request.param == "root" else "ordinary_project")


@pytest.fixture
def ref_format():
    """Unless the test is marked `both_formats`."""
    return "files"


@pytest.fixture
def project_in_tmp():
    with _project(parent=Path("/tmp")) as made:
        yield made


@pytest.fixture
def environment(project):
    """This process's own, for the Python API, as the project's commands have it."""
    with mock.patch.dict(os.environ, project.env, clear=True):
        yield


@pytest.fixture
def computer(project, environment):
    for name in ("review", "audit"):
        project.write(f"src/{name}/file", name)
    return Computer.open(project.workspace)


@pytest.fixture(scope="session")
def postgres():
    """Shared by many tests, so one that stops a server starts its own."""
    with Server(fsync="off") as server:
        yield server


@pytest.fixture
def ledger_url(postgres):
    """A value for CHIO_LEDGER: a new, empty database."""
    yield (url := postgres.new_database())
    postgres.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
