"""The worker's variables and made-up /etc files, built from nothing."""

import grp
import os
import pwd
import sys
from collections.abc import Callable, Iterable, Mapping

from chio_sandbox.confine.launch import CONTROL_DIR, HOME, TRAITS, Identity
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.network import HOSTNAME

# They hold a directory for each program, so a look-up is worth noting only beneath them.
HOME_DIRS = (".cache", ".config", ".local", ".local/share")

# None of these has a reason to hold a credential.
_PASSED_ON = """
    TERM COLORTERM COLUMNS LINES NO_COLOR FORCE_COLOR CLICOLOR CLICOLOR_FORCE LANG LANGUAGE TZ CI SOURCE_DATE_EPOCH
    LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME
    LC_ADDRESS LC_IDENTIFICATION LC_MEASUREMENT LC_NAME LC_PAPER LC_TELEPHONE
    COLORFGBG LS_COLORS TERM_PROGRAM TERM_PROGRAM_VERSION UV_PYTHON RBENV_VERSION MISE_ENV
    VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV PYENV_VERSION RUSTUP_TOOLCHAIN RUST_BACKTRACE JAVA_HOME GOROOT NODE_ENV
    NODE_PATH PERL5LIB RUBYLIB
    PYTHONPATH PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONUTF8 PYTHONIOENCODING PYTHONWARNINGS
""".split()  # noqa: SIM905
_FALLBACK_PATH = "/usr/local/bin:/usr/bin:/bin"
NAMING_A_BUNDLE = """
    SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO CARGO_HTTP_CAINFO NODE_EXTRA_CA_CERTS
    NIX_SSL_CERT_FILE AWS_CA_BUNDLE DENO_CERT
""".split()  # noqa: SIM905
# By these, the loader, the C library and OpenSSL find libraries, or files that can name some.
_LEADING_TO_CODE = """
    LD_LIBRARY_PATH LD_PRELOAD LD_AUDIT GCONV_PATH LOCPATH OPENSSL_CONF OPENSSL_CONF_INCLUDE OPENSSL_MODULES
    OPENSSL_ENGINES GIO_MODULE_DIR GIO_EXTRA_MODULES
""".split()  # noqa: SIM905
_FOR_PYTHON = ("LANG", "LC_ALL", "LC_CTYPE", "RES_OPTIONS", "LOCALDOMAIN", "LD_LIBRARY_PATH", "OPENSSL_CONF")
_NOBODY = 65534


def caller() -> Identity:
    uid, gid = os.geteuid(), os.getegid()
    try:
        return Identity(uid, gid, pwd.getpwuid(uid).pw_name, grp.getgrgid(gid).gr_name)
    except KeyError:
        return Identity(uid, gid, "worker", "worker")


def variables(environ: Mapping[str, str], who: Identity, cwd: str, is_visible: Callable[[str], bool]) -> dict[str, str]:
    # A PATH entry that the worker can't see would only fill the log with refused look-ups.
    directories = [
        entry for entry in environ.get("PATH", "").split(":") if not os.path.isabs(entry) or is_visible(entry)
    ]
    shell = environ.get("SHELL", "")
    return {
        **{name: environ[name] for name in _PASSED_ON if name in environ},
        "PATH": f"{CONTROL_DIR}/bin:{':'.join(dict.fromkeys(directories)) or _FALLBACK_PATH}",
        "HOME": HOME,
        "PWD": cwd,
        "USER": who.user,
        "LOGNAME": who.user,
        "SHELL": shell if os.path.isabs(shell) and is_visible(shell) else "/bin/sh",
    }


def loading_paths(environ: Mapping[str, str], writable: WorkerWritable) -> dict[str, list[str]]:
    """By variable, where a process may load code from that starts unconfined, maybe after the worker has written."""

    def is_safe(path: str) -> bool:
        return os.path.isabs(path) and (is_our_python(path) or not writable.controls(trace(path)))

    listed = {name: environ[name] for name in _LEADING_TO_CODE if name in environ}
    listed |= {name: listed[name].replace(" ", ":") for name in listed.keys() & {"LD_PRELOAD"}}
    return {name: list(filter(is_safe, value.replace(";", ":").split(":"))) for name, value in listed.items()}


def for_the_host(environ: Mapping[str, str], writable: WorkerWritable, roots: Iterable[str] = ()) -> dict[str, str]:
    """The variables for any process that we start outside the sandbox: none leads it to a worker's code or roots, or
    to the ledger.

    `roots` are the files and directories that SSL_CERT_FILE and SSL_CERT_DIR lead to.
    """
    lists = loading_paths(environ, writable)
    exposed = {place for path in roots if writable.controls(trace(path)) for place in (path, os.path.dirname(path))}
    for name in environ.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}:
        named = map(os.path.abspath, filter(None, environ[name].split(":")))
        lists[name] = [path for path in named if path not in exposed]
    others = {name: value for name, value in environ.items() if name not in (*lists, "CHIO_LEDGER")}
    return others | {name: ":".join(entries) for name, entries in lists.items() if entries}


def with_ledger(environ: Mapping[str, str]) -> dict[str, str]:
    """Put back what `for_the_host` leaves out, for a process that is or starts a supervisor."""
    return {**environ, "CHIO_LEDGER": os.environ.get("CHIO_LEDGER", "")}


def for_python(environ: Mapping[str, str]) -> dict[str, str]:
    """The few of them that a Python of ours needs, if it is no supervisor."""
    return {name: environ[name] for name in (*_FOR_PYTHON, "SSL_CERT_FILE", "SSL_CERT_DIR") if name in environ}


def is_our_python(path: str) -> bool:
    """The quarantine holds what a worker writes there, and without it a guard refuses that."""
    return paths.is_under_any(path, (sys.prefix, sys.base_prefix))


def etc_files(who: Identity, backend: str) -> dict[str, str]:
    # Of two rows with one id the first counts, so the caller's comes first.
    users = [
        f"{who.user}:x:{who.uid}:{who.gid}::{HOME}:/bin/sh",
        f"nobody:x:{_NOBODY}:{_NOBODY}::/:/bin/false",
    ]
    groups = [f"{who.group}:x:{who.gid}:", f"nogroup:x:{_NOBODY}:"]
    if who.uid != 0:
        users.append("root:x:0:0::/root:/bin/sh")
    if who.gid != 0:
        groups.append("root:x:0:")
    by_tcp = "" if TRAITS[backend].has_udp else " use-vc"
    return {
        "/etc/passwd": "\n".join(users) + "\n",
        "/etc/group": "\n".join(groups) + "\n",
        "/etc/hostname": f"{HOSTNAME}\n",
        "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "/etc/resolv.conf": f"nameserver 127.0.0.1\noptions timeout:30{by_tcp}\n",  # the broker may have to load first
    }
