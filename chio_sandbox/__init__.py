"""A host-enforced sandbox for Linux. Only the names exported here are public; submodules are internal."""

from chio_sandbox.errors import (
    AuthorityError,
    ChioError,
    ConsentError,
    DelegationError,
    InputError,
    RoleError,
    SandboxError,
    SessionEnded,
    ShareError,
    StateError,
)

TYPE_CHECKING = False  # chio-run imports this module too, and must not pay for the API
if TYPE_CHECKING:
    from chio_sandbox.admin.live import LiveRun
    from chio_sandbox.admin.manage_approvals import WaitingCall
    from chio_sandbox.admin.manage_consent import GivenConsent
    from chio_sandbox.admin.manage_homes import KeptHome
    from chio_sandbox.api.async_session import AsyncSession
    from chio_sandbox.api.command import Command, CompletedCommand, OutputLimitExceeded
    from chio_sandbox.api.computer import Computer, Fork, Quarantine
    from chio_sandbox.api.fleet import Fleet
    from chio_sandbox.api.grant import Grant
    from chio_sandbox.api.people import Agent, Person
    from chio_sandbox.api.process import CompletedRun, Process
    from chio_sandbox.api.receipts import History, Receipt
    from chio_sandbox.api.session import Session
    from chio_sandbox.api.usd import USD
    from chio_sandbox.changes.apply.conflicts import ForkConflict
    from chio_sandbox.changes.comparison import Change
    from chio_sandbox.changes.forks.recheck import ForkRefused
    from chio_sandbox.diagnostics.why import Explanation
    from chio_sandbox.kernel.fleet import Machine
    from chio_sandbox.records.verify.verdict import LogVerdict
    from chio_sandbox.tasks.mapping import TasksInterrupted, run_tasks
    from chio_sandbox.tasks.result import LostAttempt, TaskResult
    from chio_sandbox.tasks.task import Task
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _LOADED_LATE.items():
            if name in names:
                return getattr(import_module(f"chio_sandbox.{module}"), name)
        raise AttributeError(f"module 'chio_sandbox' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


_LOADED_LATE = {
    "api.computer": ("Computer", "Fork", "Quarantine"),
    "api.fleet": ("Fleet",),
    "kernel.fleet": ("Machine",),
    "records.verify.verdict": ("LogVerdict",),
    "api.grant": ("Grant",),
    "api.people": ("Agent", "Person"),
    "api.process": ("CompletedRun", "Process"),
    "api.receipts": ("History", "Receipt"),
    "api.session": ("Session",),
    "api.async_session": ("AsyncSession",),
    "api.command": ("Command", "CompletedCommand", "OutputLimitExceeded"),
    "api.usd": ("USD",),
    "admin.manage_approvals": ("WaitingCall",),
    "admin.manage_consent": ("GivenConsent",),
    "changes.apply.conflicts": ("ForkConflict",),
    "changes.comparison": ("Change",),
    "changes.forks.recheck": ("ForkRefused",),
    "admin.manage_homes": ("KeptHome",),
    "admin.live": ("LiveRun",),
    "diagnostics.why": ("Explanation",),
    "tasks.mapping": ("TasksInterrupted", "run_tasks"),
    "tasks.result": ("LostAttempt", "TaskResult"),
    "tasks.task": ("Task",),
}
__all__ = [
    "USD",
    "Agent",
    "AsyncSession",
    "AuthorityError",
    "Change",
    "ChioError",
    "Command",
    "CompletedCommand",
    "CompletedRun",
    "Computer",
    "ConsentError",
    "DelegationError",
    "Explanation",
    "Fleet",
    "Fork",
    "ForkConflict",
    "ForkRefused",
    "GivenConsent",
    "Grant",
    "History",
    "InputError",
    "KeptHome",
    "LiveRun",
    "LogVerdict",
    "LostAttempt",
    "Machine",
    "OutputLimitExceeded",
    "Person",
    "Process",
    "Quarantine",
    "Receipt",
    "RoleError",
    "SandboxError",
    "Session",
    "SessionEnded",
    "ShareError",
    "StateError",
    "Task",
    "TaskResult",
    "TasksInterrupted",
    "WaitingCall",
    "__version__",
    "run_tasks",
]
__version__ = "0.1.0"
