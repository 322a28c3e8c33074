"""A credential's settings, and what stands for it in the worker."""

from msgspec import Struct, structs

from chio_sandbox.kernel.credentials import Rules


class Credential(Struct, frozen=True):
    name: str
    rules: Rules = Rules()
    key_env: tuple[str, ...] = ()  # the first that is set counts
    key_command: tuple[str, ...] = ()
    ssh_command: tuple[str, ...] = ("ssh",)
    header: str = ""  # it carries the bare key, in place of Authorization
    username: str = ""  # for Basic authentication, in place of Bearer
    ca_file: str = ""
    like: str = ""  # the ready-made credential that it starts from
    url: str = ""  # of a package index
    stated: frozenset[str] = frozenset()  # the keys that its table of settings gave


class Unlocked(Struct, frozen=True):
    """A credential of a run. It must never be stored or shown."""

    settings: Credential
    key: str = ""  # empty if it is only for ssh
    placeholder: str = ""
    trusted: str = ""  # the certificates in its ca_file
    variables: dict[str, str] = {}  # for the worker
    ssh_command: tuple[str, ...] = ()  # with its program found; empty if it is not for ssh
    ssh_variables: dict[str, str] = {}
    ssh_paths: tuple[str, ...] = ()  # the host's paths that those two name, and ssh's settings

    def for_broker(self) -> "Unlocked":
        """ssh's variables are all the host's, with every other key among them."""
        return structs.replace(self, ssh_variables={}, ssh_paths=())

    def __repr__(self) -> str:
        return f"<the credential {self.settings.name}>"


class CertificateAuthority(Struct, frozen=True):
    """The certificate authority of one run and its sub-workers, in PEM. Only they trust it."""

    certificate: str
    key: str
