"""The `secrets` guard: credentials that lie in the workspace can't be read or changed."""

import re
from collections.abc import Collection

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Files, Guard, Touch, has_second_name
from chio_sandbox.kernel.expressions import compile_late
from chio_sandbox.kernel.guards.packages import is_in_package

NAME = "secrets"

_SECRET = compile_late(
    r"""/(
        \.env | \.env[._~-][^/]* | [^/]+\.env | \.envrc | \.dev\.vars | \.streamlit/secrets\.toml
      | [._]netrc | \.pypirc | \.pgpass | \.git-credentials | \.htpasswd | \.vault-token | \.s3cfg
      | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | [^/]+\.(key|p12|pfx|jks|keystore|ppk)
      | \.ssh/[^/]+ | \.aws/credentials | \.docker/config\.json | \.kube/config | \.cargo/credentials(\.toml)?
    )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_HARMLESS = compile_late(
    r"""( [/._-](example|sample|template|tmpl|dist|defaults|schema)(\.(env|json|ya?ml|[jt]s))?
        | \.(pub|md|rst|d\.[cm]?ts) | /\.ssh/(known_hosts|config)
        | /\.git/(.+/)?refs/.+  # a branch may be called anything
        )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
# These names are as often public as not, so their content decides.
_MAYBE_SECRET = compile_late(
    r"""( \.(pem|p8|asc) | \.(pem|key)(~|\.(bak|old|orig)) | /id_(rsa|dsa|ecdsa|ed25519)[^/.]*(\.(bak|old|orig))?
        | /\.npmrc | /\.yarnrc\.yml | /(credentials|service[-_]?account[^/]*|client_secret[^/]*)\.json
        )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_CONTENT = compile_late(
    rb"""PRIVATE\ KEY(\ BLOCK)?-----
      | "(client_secret|refresh_token)"
      | (_auth|_authToken|_password|npmAuthToken|npmAuthIdent) [ \t]*[=:][ \t]* ["']? [^\s"'$]""",
    re.VERBOSE,
)
HOLDERS = ("/.ssh", "/.aws", "/.docker", "/.kube", "/.cargo", "/.streamlit")
# Nobody puts a key in these, and uv links them from its cache, which may be in the workspace.
_BUNDLES = ("/cacert.pem", "/cacerts.pem", "/ca-bundle.pem", "/roots.pem")
_PUBLIC_CONTENT = compile_late(rb"\s*-----BEGIN (CERTIFICATE|(RSA |PGP )?PUBLIC KEY)")


class SecretsGuard(Guard):
    """`linked` holds the files that secret names lead to by symbolic link."""

    name = NAME

    def __init__(self, linked: Collection[str] = ()) -> None:
        self._linked = linked

    def objection(self, touch: Touch, files: Files) -> str | None:
        path = touch.path
        is_linked = path in self._linked
        by_name = is_linked or has_secret_name(path)
        is_holder = touch.kind == "link" and path.lower().endswith(HOLDERS)
        is_suspect = by_name or is_holder or may_hold_secret(path)
        if not is_suspect or not paths.is_under(path, paths.WORKSPACE):
            return None
        if is_in_package(path) and not is_linked:
            return None
        if (by_name or not path.endswith(_BUNDLES)) and _leaves_a_way_in(touch, files, by_name):
            return "a credential that is put there later could be read by another name"
        if files.kind(path) != "file" or files.is_own(path):
            return None
        content = files.content(path)
        is_secret = holds_secret(content) or (by_name and not _PUBLIC_CONTENT.match(content))
        if not is_secret or files.is_tracked(path):
            return None
        return "it looks like a credential, and git does not track this content"


def _leaves_a_way_in(touch: Touch, files: Files, by_name: bool) -> bool:
    """A name for secrets may be a link only to another, here or straight above, as in `api/.env -> ../.env`."""
    if touch.action is Action.PLACE and touch.kind == "link":
        text = (touch.content or files.content(touch.source or touch.path)).decode(errors="replace")
        target = "/" + re.sub(r"\A(\.\.?/)+", "", text)
        return target.count("/") > 1 or not (has_secret_name(target) or (not by_name and _MAYBE_SECRET.search(target)))
    return touch.kind in (None, "file") and has_second_name(touch, files)


def may_hold_secret(path: str) -> bool:
    """Whether its content decides."""
    return _MAYBE_SECRET.search(path, path.rfind("/")) is not None


def holds_secret(content: bytes) -> bool:
    return _SECRET_CONTENT.search(content) is not None


def has_secret_name(path: str) -> bool:
    # Every open is judged, so the search covers only what can match: the last two segments.
    return _SECRET.search(path, path.rfind("/", 0, path.rfind("/"))) is not None and _HARMLESS.search(path) is None
