import os
from unittest import mock

import pytest

from chio_sandbox.adapters.settings import ChioSettings


@pytest.fixture(autouse=True)
def harness(project, monkeypatch):
    """The test is the harness: it works in the project, has a key in its variables, and reports to nobody."""
    variables = {"OPENAI_API_KEY": "the-harness-key", "OPENAI_AGENTS_DISABLE_TRACING": "1", "INSPECT_DISPLAY": "none"}
    project.env |= variables | {"MSWEA_CONFIGURED": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    monkeypatch.chdir(project.workspace)
    with mock.patch.dict(os.environ, project.env, clear=True):
        yield


@pytest.fixture
def empty():
    """The project of the sandboxes that name none."""
    return ChioSettings().computer()
