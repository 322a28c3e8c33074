"""Starting another Python of ours, which loads nothing that a worker could have left.

It reads no variable of Python's and no .pth file, and doesn't search the current directory: any of them may lead into a
project. It has the standard library, installed packages and chio_sandbox. `scripts/chio-start` does the same for the
two commands.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress

import msgspec

_START = """
import sys
sys.prefix = sys.exec_prefix = {prefix!a}
sys.path.append({home!a}); import chio_sandbox; sys.path[-1:] = {directories!a}
sys.modules.update(dict.fromkeys({without!a}))
from {module} import main; main()
"""


def command(module: str, *options: str, further_dir: str | None = None, without: tuple[str, ...] = ()) -> list[str]:
    """The command line that runs the module's `main`. `options` are for the interpreter.

    `without` names optional packages that would only slow its start.
    """
    directories = [*_package_dirs(), *filter(None, [further_dir])]
    home = _dir_of(os.path.dirname(__file__))
    source = _START.format(prefix=sys.prefix, home=home, directories=directories, module=module, without=without)
    # So that a file's name means the same bytes to both, even if the locale's variables have changed since we started.
    spelling = f"-Xutf8={sys.getfilesystemencoding() == 'utf-8':d}"
    return [sys.executable, "-I", "-S", *options, spelling, "-c", source]


def kept_locale() -> dict[str, str]:
    """Outside UTF-8, `command` needs this variable to spell names as we do. Ours may have changed since we started."""
    if (encoding := sys.getfilesystemencoding()) == "utf-8":
        return {}
    import codecs
    import locale

    with suppress(LookupError):
        if codecs.lookup(locale.getencoding()).name == encoding:
            return {"LC_ALL": locale.setlocale(locale.LC_CTYPE)}
    return {}


def code_dirs() -> set[str]:
    """Where a Python that `command` started may yet load code from."""
    directories = filter(os.path.isdir, sys.path)
    packages = (f"{directory}/{name}/__init__.py" for directory in directories for name in os.listdir(directory))
    # Some installers fill a virtualenv with symlinks to their cache.
    linked = (os.path.dirname(os.path.realpath(file)) for file in packages if _is_linked(file))
    libraries = filter(None, (f"{sys.base_prefix}/lib", *os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    return {*sys.path, *linked, *libraries, os.path.dirname(os.path.dirname(__file__))}


def installation() -> Iterator[str]:
    """The paths that decide which code our commands run."""
    yield from (os.path.dirname(os.path.dirname(__file__)), sys.executable, os.path.abspath(sys.argv[0]))
    yield f"{os.path.dirname(os.path.realpath(sys.argv[0]))}/chio-start"
    for prefix in {sys.prefix, sys.base_prefix}:
        yield from (f"{prefix}/{part}" for part in ("bin", "lib", "lib64", "pyvenv.cfg"))
    is_all_ours = sys.flags.isolated and sys.flags.no_site  # a directory of pip's --target may have any name
    yield from {_dir_of(msgspec.__file__), *(each for each in sys.path if is_all_ours or each.endswith("-packages"))}


def _package_dirs() -> list[str]:
    """A program that uses the API may have anything on its path, and may have our dependencies by PYTHONPATH."""
    named = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if not sys.flags.isolated}
    installed = [each for each in sys.path if each.endswith("-packages") and os.path.isabs(each) and each not in named]
    dependencies = _dir_of(msgspec.__file__)
    return installed if dependencies in installed else [dependencies, *installed]


def _is_linked(file: str) -> bool:
    return os.path.islink(file) or (os.path.islink(os.path.dirname(file)) and os.path.exists(file))


def _dir_of(member: str) -> str:
    """The directory that holds the package that holds `member`."""
    return os.path.dirname(os.path.dirname(os.path.abspath(member)))
