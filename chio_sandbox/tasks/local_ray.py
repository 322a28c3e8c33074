"""A Ray for one batch alone. Ray runs code for whoever connects, so nobody else may be able to."""

import os
import secrets
import sys

import chio_sandbox
from chio_sandbox.errors import ChioError

LOCAL = "local"
_PREFIX = "CHIO_RAY_PREFIX"
_OBJECT_STORE_BYTES = 512 << 20  # results only pass through it


def make_private() -> None:
    """Before Ray is imported."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this keeps every listener on loopback
        RAY_USAGE_STATS_ENABLED="0",
        RAY_worker_niceness="0",  # a task would inherit it
        RAY_enable_metrics_collection="0",  # their port asks for no token
    )


def pass_on_isolation() -> None:
    """Ray gives its Pythons our -S, so they read no .pth file, which could lead into a project. They get our path."""
    home = os.path.dirname(os.path.dirname(chio_sandbox.__file__))
    os.environ.update({"PYTHONPATH": ":".join([*sys.path, home]), _PREFIX: sys.prefix})


def restore_in_worker() -> None:
    """Undoes `pass_on_isolation`, so that a task's run is as it would be anywhere else."""
    if prefix := os.environ.pop(_PREFIX, None):
        sys.prefix = sys.exec_prefix = prefix
        del os.environ["PYTHONPATH"]


def start(directory: str) -> None:
    import ray
    from ray._private.node import Node

    # Even with no dashboard and no statistics, that server would start, and ask three clouds' metadata addresses.
    # No option or variable of Ray's stops that.
    if not hasattr(Node, "start_api_server"):
        raise ChioError(f"Ray {ray.__version__} can't be kept from probing the network", "start one, and name it")
    Node.start_api_server = lambda *_, **__: None
    ray.init(
        LOCAL,
        include_dashboard=False,
        num_gpus=0,
        resources={"TPU": 0},  # to describe one, Ray asks Google's metadata server
        object_store_memory=_OBJECT_STORE_BYTES,
        log_to_driver=False,
        logging_level="error",
        _temp_dir=directory,
    )
