import os
from unittest import mock

import pytest

from chio_sandbox import Computer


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
