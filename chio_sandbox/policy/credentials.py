"""Unlocking a credential for a run: fetching its key on the host, by nothing that a worker could have written."""

import glob
import itertools
import os
import pwd
import re
import secrets
import ssl
import string
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from chio_sandbox.brokers.credentials import ready_made
from chio_sandbox.brokers.credentials.credential import Credential, Unlocked
from chio_sandbox.brokers.http.redaction import SHORTEST_SECRET
from chio_sandbox.brokers.tools import servers
from chio_sandbox.errors import InputError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.planning import worker_trust

_COMMAND_SECONDS = 120  # it may ask for a password
_MAX_KEY = 8192
_SYSTEM_SSH = "/etc/ssh"
_PUBLIC_PREFIX = "eyJ|[a-z]{2,8}[_-]((pat|ant|proj|live|test)[_-])?"


def unlocked(credential: Credential, environ: Mapping[str, str], writable: WorkerWritable) -> Unlocked:
    """`writable` is where this run's worker, or an earlier one, could write."""
    name, rules = credential.name, credential.rules
    if not (rules.hosts or rules.ssh):
        wanted = "url" if credential.like == "pypi" else "hosts"
        raise InputError(f"the credential {name} is for no host", f"give {wanted} under [credentials.{name}]")

    def is_exposed(path: str) -> bool:
        return writable.controls(trace(path))

    if credential.ca_file and is_exposed(credential.ca_file):
        raise InputError(
            f"{credential.ca_file}, the ca_file of the credential {name}, is where a worker can write",
            "check it, and move it outside the workspace and every -w path",
        )
    key = _key(credential, environ, is_exposed) if rules.hosts else ""
    placeholder = placeholder_for(key)
    made = Unlocked(credential, key, placeholder, _trusted(credential), ready_made.variables(credential, placeholder))
    if not rules.ssh:
        return made
    subject = f"the ssh_command of the credential {name}"
    command, variables = _safe_to_run(subject, credential.ssh_command, environ, is_exposed)
    obeyed = _ssh_settings(command, {**environ, "HOME": _account_home(environ)})
    if exposed := next(filter(is_exposed, obeyed), None):
        raise InputError(
            f"{subject} runs unconfined and obeys {exposed}, where a worker can write",
            "move that outside, or use a token",
        )
    named = [path for text in (*command, *variables.values()) for path in _paths_in(text, environ)]
    used = servers.used_paths(servers.ToolServer("", command=command, path=variables["PATH"]), environ)
    return replace(made, ssh_command=command, ssh_variables=variables, ssh_paths=(*obeyed, *used, *named))


def _ssh_settings(command: tuple[str, ...], environ: Mapping[str, str]) -> list[str]:
    """ssh's settings, where their Include lines may lead, and the paths in lines that run code or vouch for a host."""
    own = f"{environ['HOME']}/.ssh"
    chosen = [word[2:] or after for word, after in itertools.pairwise((*command, "")) if word.startswith("-F")]
    unread = [
        (f"{_SYSTEM_SSH}/ssh_config", _SYSTEM_SSH),
        *((os.path.join("/", file), own) for file in (f"{own}/config", *chosen)),
    ]
    found, seen = [file for file, _ in unread], set()
    while unread:
        file, base = unread.pop()
        if (real := os.path.realpath(file), base) in seen or not os.path.isfile(file):
            continue
        seen.add((real, base))
        with suppress(OSError), open(file, errors="surrogateescape") as lines:
            for keyword, value in re.findall(r'(?m)^[ \t]*"?(\w+)"?[ \t=]+(.*)', lines.read()):
                value = re.sub(r"\$\{(\w+)\}", lambda name: environ.get(name[1], ""), value.replace("%d", "${HOME}"))
                if re.fullmatch("(?i)match|.*(command|provider|knownhostsfile)", keyword):
                    found += _paths_in(value, environ)
                for word in (
                    re.findall(r"""(?:"[^"]*"|'[^']*'|\\.|\S)+""", value) if keyword.lower() == "include" else ()
                ):
                    # A token such as %h may stand for anything.
                    word = re.sub("%.", "*", re.sub(r"""\\(?= )|["']""", "", word))
                    pattern = os.path.join(base, os.path.expanduser(word))
                    # A worker that can write a directory on the way can add a match.
                    found += [
                        path for part in (pattern, *paths.ancestors(pattern)) for path in (part, *glob.glob(part))
                    ]
                    unread += [(path, base) for path in glob.glob(pattern)]
    return list(dict.fromkeys(found))


def _account_home(environ: Mapping[str, str]) -> str:
    """ssh goes by that, and not by HOME."""
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return environ.get("HOME", "/")


def placeholder_for(key: str) -> str:
    """With the key's prefix, length and separators, since clients check those."""
    prefix = found[0] if (found := re.match(_PUBLIC_PREFIX, key)) and len(found[0]) <= len(key) // 3 else ""
    rest = key[len(prefix) :]
    letters = "0123456789abcdef" if re.fullmatch("[0-9a-f-]+", rest) else string.ascii_letters + string.digits
    return prefix + "".join(each if each in ".-_:" else secrets.choice(letters) for each in rest)


def _key(credential: Credential, environ: Mapping[str, str], is_exposed: Callable[[str], bool]) -> str:
    subject, variables = f"the credential {credential.name}", credential.key_env
    source = next((name for name in variables if environ.get(name, "").strip()), None)
    if credential.key_command and ("key_command" in credential.stated or not source):
        try:
            key, source = _output(credential, environ, is_exposed), "the output of its key_command"
        except InputError as error:
            if "key_command" in credential.stated:
                raise
            raise InputError(f"{variables[0]} is not set, and {error.cause}", f"export {variables[0]}") from None
    elif source:
        key = environ[source].strip()
    elif variables:
        raise InputError(f"{subject} needs a key, and {variables[0]} is not set", "export it")
    else:
        raise InputError(f"{subject} has no key", f"give key_env or key_command under [credentials.{credential.name}]")
    if not re.fullmatch(f"[!-~]{{{SHORTEST_SECRET},{_MAX_KEY}}}", key):
        raise InputError(
            f"{subject} takes its key from {source}, which is not one word of at least {SHORTEST_SECRET} characters",
            "give the token alone",
        )
    return key


def _output(credential: Credential, environ: Mapping[str, str], is_exposed: Callable[[str], bool]) -> str:
    subject = f"the key_command of the credential {credential.name}"
    command, variables = _safe_to_run(subject, credential.key_command, environ, is_exposed)
    try:
        done = subprocess.run(
            command, cwd="/", env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=_COMMAND_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{subject} took over {_COMMAND_SECONDS}s", "check that it works outside") from None
    except OSError as error:
        raise InputError(f"{subject} can't be started ({error.strerror})", "check that it works outside") from None
    if done.returncode:
        raise InputError(f"{subject} failed with status {done.returncode}", "check that it works outside")
    return done.stdout.decode("utf-8-sig", "replace").strip()


def _safe_to_run(
    subject: str, command: tuple[str, ...], environ: Mapping[str, str], is_exposed: Callable[[str], bool]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The command with its program found, and its variables. It starts in /, so relative paths lead to no project."""

    def exposed_in(text: str) -> str | None:
        return next(filter(is_exposed, _paths_in(text, environ)), None)

    try:
        # The command runs unconfined, so it gets the same checks as a tool server.
        server = servers.located(servers.ToolServer("", command=command), environ, is_exposed, subject)
    except InputError as error:
        raise InputError(error.cause, "install it outside the workspace and every -w path") from None
    if used := next(filter(None, map(exposed_in, server.command)), None):
        raise InputError(f"{subject} runs unconfined and uses {used!r}, where a worker can write", "move that outside")
    left_out = "PWD", "OLDPWD", "CHIO_LEDGER"
    kept = {name: value for name, value in environ.items() if name not in left_out and not exposed_in(value)}
    return server.command, kept | {"PATH": server.path}


def _paths_in(text: str, environ: Mapping[str, str]) -> list[str]:
    text = re.sub(r"~(?=/)|\$HOME\b|\$\{HOME\}", lambda _: environ.get("HOME", ""), text)
    return [*re.findall(r"/[^\s\"'`:;,|&<>()=]+", text), *re.findall("^/.*", text)]


def _trusted(credential: Credential) -> str:
    if not credential.ca_file:
        return ""
    subject = f"{credential.ca_file}, the ca_file of the credential {credential.name},"
    try:
        certificates = "".join(worker_trust.certificates_in(credential.ca_file))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError):
        raise InputError(f"{subject} holds no certificate in PEM", "convert it with 'openssl x509'") from None
    except OSError as error:
        raise InputError(f"{subject} can't be read ({error.strerror})", "check the path") from None
    return certificates
