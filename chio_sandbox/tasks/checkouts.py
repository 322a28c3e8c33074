"""Fetching a task's git URL, once on each node. git runs unconfined here, so nothing that it fetches may be obeyed."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

from chio_sandbox.errors import InputError
from chio_sandbox.policy.workspace import host_variables
from chio_sandbox.store.state_dir import StateDir, xdg_dir

_PROTOCOLS = ("https", "http", "ssh", "git", "file")
_URL = re.compile(rf"(?:{'|'.join(_PROTOCOLS)})://(?:\w[\w.-]*@)?(?!-)[^\s@/?#]*/[^\s?#]+")
_SCP_STYLE = re.compile(r"(?:\w[\w.-]*@)?\w[\w.-]*:(?![-:]|//)[^\s@]+")
_MAX_SECONDS = 1800
_POLL_SECONDS = 1


def is_url(project: str) -> bool:
    """As git decides it: a colon before any slash."""
    return ":" in project.partition("/")[0]


def check(url: str, ref: str | None) -> None:
    """The URL is never quoted, since it may hold a credential, even one with a slash that makes it look like a path."""
    if re.match(r"https?://.*@|[^/@]*:[^/@]*@|\w+://[^/@]*:.*@", url):
        raise InputError(
            "the project's URL holds a credential, which results and Ray's logs would show",
            "remove it, and give git on each node a credential helper or an ssh key; write an @ in a path as %40",
        )
    if not (_URL.fullmatch(url) or _SCP_STYLE.fullmatch(url)) or not url.isprintable():
        raise InputError(
            "the project is not a usable git URL",
            f"give USER@HOST:PATH, or a URL with no query that starts with one of {', '.join(_PROTOCOLS)}",
        )
    if ref is not None and not re.fullmatch(r"\w[\w./+@-]*", ref):
        raise InputError(f"ref: {ref[:80]!r} is not usable", "give a branch, a tag or a whole commit id")


def checkout(batch: str, url: str, ref: str | None, keep_on: Callable[[], None]) -> tuple[str, str]:
    """The work tree and its commit. `keep_on` is called every second, and raises to give up."""
    place = f"{_top(batch)}/{sha256(f'{url} {ref}'.encode()).hexdigest()[:16]}"
    name = re.sub(r"[^\w.-]", "_", re.split("[/:]", url.rstrip("/"))[-1].removesuffix(".git")).strip(".")
    tree = f"{place}/{name[:64] or 'project'}"
    os.makedirs(place, mode=0o700, exist_ok=True)
    with open(f"{place}/.commit", "a+") as done:
        while not _has_locked(done.fileno()):
            keep_on()
            time.sleep(_POLL_SECONDS / 10)
        done.seek(0)
        if not (commit := done.read()):
            shutil.rmtree(tree, ignore_errors=True)  # what a failed attempt left
            os.mkdir(tree)
            done.write(commit := _fetch(tree, url, ref or "HEAD", keep_on))
    return tree, commit


def remove(batch: str) -> None:
    shutil.rmtree(_top(batch), ignore_errors=True)


def _top(batch: str) -> str:
    """Not in the state directory, where no project may lie."""
    return f"{xdg_dir(os.environ, 'CACHE', '.cache')}/chio-checkouts/{batch}"


def _has_locked(fd: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _fetch(tree: str, url: str, ref: str, keep_on: Callable[[], None]) -> str:
    """Only the fetch has the node's git settings, for their credentials. In a checkout they could start filters."""
    environ = host_variables(StateDir.from_environment(os.environ))
    inherited = {name: value for name, value in environ.items() if not name.startswith("GIT_")}
    bare = inherited | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    online = {name: value for name, value in environ.items() if re.match("(?!GIT_)|GIT_(SS[HL]|CONFIG|ASK)", name)}
    online |= {"GIT_ALLOW_PROTOCOL": ":".join(_PROTOCOLS), "GIT_TERMINAL_PROMPT": "0"}

    def git(variables: dict[str, str], *words: str) -> str:
        return _run(["git", "-c", f"core.hooksPath={os.devnull}", *words], tree, variables, keep_on)

    git(bare, "init", "--quiet", "--template=")
    git(online, "fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--no-auto-gc", "--", url, ref)
    commit = git(bare, "rev-parse", "--verify", "FETCH_HEAD^{commit}").strip()
    os.unlink(f"{tree}/.git/FETCH_HEAD")  # it has the URL as the node's settings rewrote it
    git(bare, "checkout", "--quiet", "--detach", commit)
    return commit


def _run(command: list[str], tree: str, variables: dict[str, str], keep_on: Callable[[], None]) -> str:
    if not shutil.which("git"):
        raise InputError("git is not installed", "install it on each node")
    deadline = time.monotonic() + _MAX_SECONDS
    with tempfile.TemporaryFile() as errors:
        # In a session of its own, ssh finds no terminal to ask on.
        with subprocess.Popen(
            command,
            cwd=tree,
            env=variables,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as git:
            try:
                while time.monotonic() < deadline:
                    with suppress(subprocess.TimeoutExpired):
                        printed = git.communicate(timeout=_POLL_SECONDS)[0]
                        if git.returncode == 0:
                            return printed.decode()
                        break
                    keep_on()
            finally:
                if git.returncode is None:
                    os.killpg(git.pid, signal.SIGKILL)
        errors.seek(0)
        said = re.sub(r"://\S*@", "://", errors.read(4096).decode(errors="replace"))
    raise InputError(
        f"git {command[3]} failed: {' '.join(said.split()) or 'it took too long'}", "check the URL and ref"
    )
