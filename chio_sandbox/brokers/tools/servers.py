"""A tool server's settings, the host's files that it runs, and what tells the worker where to find it."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping

from msgspec import DecodeError, Struct, json, structs

from chio_sandbox.errors import InputError
from chio_sandbox.hostfs.symlinks import trace

SCRIPT_SUFFIXES = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".pl", ".php", ".jar", ".dll")
DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_RUNS_ITS_ARGUMENT = (
    r"(python|pypy|ruby|perl|php)[0-9.]*|node|deno|bunx?|tsx|(ba|da|z)?sh|uvx?|pipx|poetry|p?np[mx]|yarn|go"
)
_NAMES_A_PROJECT = ("--directory", "--project", "--prefix", "--from", "--spec", "--with-editable", "--python", "-C")


class ToolServer(Struct, frozen=True):
    """It has a command or a URL, and never holds a credential: only the names of the host's variables."""

    name: str
    tiers: dict[str, str] = {}
    command: tuple[str, ...] = ()
    env: tuple[str, ...] = ()  # NAME, which is read on the host, or NAME=VALUE
    cwd: str = "/"
    url: str | None = None
    token_env: str | None = None
    timeout: float = 600  # seconds for one call
    start_timeout: float = 60
    path: str = DEFAULT_PATH  # the command's PATH
    grant: dict[str, tuple[str, ...]] | None = None  # if it has one, it runs confined


def variables(servers: Mapping[str, ToolServer], origin: str) -> dict[str, str]:
    urls = {name: f"{origin}/{name}" for name in servers}
    config = {"mcpServers": {name: {"type": "http", "url": url} for name, url in urls.items()}}
    return {
        **{f"CHIO_TOOL_{name.upper().replace('-', '_')}_URL": url for name, url in urls.items()},
        "CHIO_MCP_CONFIG": json.encode(config).decode(),
    }


def host_variables(servers: Mapping[str, ToolServer]) -> list[str]:
    return [name for server in servers.values() for name in (*server.env, server.token_env or "")]


def environment(server: ToolServer, environ: Mapping[str, str]) -> dict[str, str]:
    entries = (entry.partition("=") for entry in server.env)
    return {name: value if is_given else environ[name] for name, is_given, value in entries} | {"PATH": server.path}


def unusable(server: ToolServer, environ: Mapping[str, str]) -> InputError | None:
    for name in (*server.env, server.token_env):
        if name and "=" not in name and name not in environ:
            return InputError(f"the tool server {server.name} needs the variable {name}, which is not set", "export it")
    if server.token_env and not re.fullmatch("[!-~]+", environ[server.token_env].strip()):
        return InputError(
            f"{server.token_env} is empty or has characters that no token has", "set it to the token alone"
        )
    return None


def located(
    server: ToolServer, environ: Mapping[str, str], is_writable: Callable[[str], bool], subject: str = ""
) -> ToolServer:
    """The server with its program found, such that it runs nothing that a worker can write.

    `is_writable` says whether this run's worker, or an earlier one, could write at a host path.
    `subject` is what messages call it.
    """
    subject = subject or f"the tool server {server.name}"

    def is_exposed(path: str) -> bool:
        return any(map(is_writable, trace(path).steps))

    if error := unusable(server, environ):
        raise error
    if not server.command:
        return server
    given = dict(entry.split("=", 1) for entry in server.env if "=" in entry)
    entries = given.get("PATH", environ.get("PATH", DEFAULT_PATH)).split(":")
    path = ":".join(entry for entry in entries if os.path.isabs(entry) and not is_exposed(entry)) or DEFAULT_PATH
    wanted = server.command[0]
    program = _which(wanted, path) or _which(wanted, ":".join(entries))
    if program is None:
        raise InputError(
            f"{subject} runs {wanted!r}, which was not found or is not executable",
            f"install it, or correct tools.{server.name}.command",
        )
    if not os.path.isdir(server.cwd):
        raise InputError(f"{subject} starts in {server.cwd!r}, which is not a directory", "correct cwd")
    server = structs.replace(server, command=(program, *server.command[1:]), path=path)
    for used in used_paths(server, environ):
        if is_exposed(used):
            how = "unconfined" if server.grant is None else "under its own grant"
            raise InputError(
                f"{subject} runs {how} and uses {used!r}, where a worker can write",
                "install it outside the workspace and every -w path",
            )
    return server


def used_paths(server: ToolServer, environ: Mapping[str, str]) -> list[str]:
    """All that decides which code it runs, but for its PATH."""
    files = host_paths(server)
    linked = [directory for file in files for directory in _linked_into_virtualenv(file)]
    return [*files, server.cwd, *_search_dirs(server, environ), *linked, *(server.grant or {}).get("runtime", ())]


def host_paths(server: ToolServer) -> list[str]:
    """The program, the scripts and projects among its arguments, and their interpreters."""
    if not server.command:
        return []
    program, *arguments = server.command
    scripts = [word for word in arguments if word.endswith(SCRIPT_SUFFIXES)]
    if re.fullmatch(_RUNS_ITS_ARGUMENT, os.path.basename(program)):
        words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("-") else [word])]
        scripts += _possible_scripts([word for word in words if word != "run"])
        scripts += [value for option, value in itertools.pairwise(words) if option in _NAMES_A_PROJECT]
    found = []
    for file in filter(None, (_which(program, server.path), *(os.path.join(server.cwd, each) for each in scripts))):
        found += [file, *_interpreter(file, server.path)]
    return list(dict.fromkeys(found))


def _possible_scripts(words: list[str]) -> Iterator[str]:
    """The first word that is no option. One that follows an option may be its value, so the next counts too."""
    for before, word in itertools.pairwise(("", *words)):
        if not word.startswith("-"):
            yield word
            if not before.startswith("-") or before in ("-m", "-c", "-e"):
                return


def _search_dirs(server: ToolServer, environ: Mapping[str, str]) -> list[str]:
    """Where variables such as PYTHONPATH and NODE_PATH make the server look for code."""
    directories = []
    for name, is_given, value in (entry.partition("=") for entry in server.env):
        if re.fullmatch("(PYTHON|NODE_|CLASS|GEM_|LD_LIBRARY_)PATH|RUBYLIB|PERL5LIB|PYTHONHOME", name):
            directories += [
                os.path.join(server.cwd, part) for part in (value if is_given else environ[name]).split(":")
            ]
    return directories


def _linked_into_virtualenv(program: str) -> list[str]:
    """The directories that editable installs have put on the import path of the virtualenv that holds `program`."""
    import glob
    from urllib.parse import unquote, urlsplit

    prefix, directories = os.path.dirname(os.path.dirname(program)), []
    if os.path.isfile(f"{prefix}/pyvenv.cfg"):
        for path in glob.glob(f"{glob.escape(prefix)}/lib/python*/site-packages/*.pth"):
            with contextlib.suppress(OSError), open(path, errors="surrogateescape") as lines:
                directories += [line.rstrip() for line in lines if line.startswith("/")]
        for path in glob.glob(f"{glob.escape(prefix)}/lib/python*/site-packages/*.dist-info/direct_url.json"):
            with contextlib.suppress(OSError, DecodeError), open(path, "rb") as file:
                match json.decode(file.read()):  # setuptools links some projects by an import hook, with no path
                    case {"url": str(url), "dir_info": {"editable": True}}:
                        directories.append(unquote(urlsplit(url).path, errors="surrogateescape"))
    return directories


def _which(program: str, path: str) -> str | None:
    for candidate in (os.path.join(directory, program) for directory in path.split(":")):
        if os.path.isabs(candidate) and os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate
    return None


def _interpreter(file: str, path: str) -> list[str]:
    try:
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as source:
            line = source.readline(256)
    except OSError:
        return []
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    return [program for word in words if (program := _which(word, path))]
