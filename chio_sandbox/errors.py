"""The errors that users see. Each reads as one line: the cause, then the remedy."""


class ChioError(Exception):
    """Base of every error that chio-sandbox raises on purpose. Programs go by `code`, since the words may change."""

    code = "error"

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause if remedy is None else f"{cause}; {remedy}")
        self.cause, self.remedy = cause, remedy


class InputError(ChioError):
    """A flag, a file or a value is not usable as given."""

    code = "input"


class StateError(ChioError):
    """The state directory is damaged, or can't be written."""

    code = "state"


class BusyError(StateError):
    """Another process has the stored state locked. Nothing was changed, and it is worth trying again."""

    code = "busy"


class LedgerLost(BusyError):
    """The server that CHIO_LEDGER names does not answer, or turns us away."""

    code = "ledger"


class SandboxError(ChioError):
    """The host could not confine the worker."""

    code = "sandbox"


class SessionEnded(SandboxError):
    """The run that a command was to join, or had joined, is over."""

    code = "ended"


class FormatError(ChioError):
    """A token, receipt or checkpoint is not in the wire format."""

    code = "format"


class AuthorityError(ChioError):
    """The kernel refused to issue, change or end some authority. Nothing stored has changed."""

    code = "authority"


class DelegationError(AuthorityError):
    """A child would have more than its parent can give."""

    code = "delegation"


class ShareError(DelegationError):
    """The children's shares would add up to more than their parent's, or to more money than it has left."""

    code = "share"


class RoleError(AuthorityError):
    """The account's role or host scope does not allow this."""

    code = "role"


class ConsentError(AuthorityError):
    """Only the person whose privacy is at stake can agree to this."""

    code = "consent"


def at_origin(origin: str, error: InputError) -> InputError:
    """The same error, led by the option, file or key that it is about."""
    return InputError(f"{origin}: {error.cause}", error.remedy)
