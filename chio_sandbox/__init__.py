"""A host-enforced sandbox for Linux. Only the names exported here are public; submodules are internal."""

from chio_sandbox.kernel.errors import ChioError

__all__ = ["ChioError", "__version__"]
__version__ = "0.1.0"
