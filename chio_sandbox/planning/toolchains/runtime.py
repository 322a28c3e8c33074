"""The runtime: what the worker may read at native speed, with no receipt but the launch's."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct

from chio_sandbox.guards.secrets import has_secret_name
from chio_sandbox.hostfs.host_files import names_in
from chio_sandbox.hostfs.symlinks import Trace
from chio_sandbox.kernel import paths

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
# Tables that nearly every program reads, on any distribution. `public_files` judges the rest of /etc.
_ETC = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d os-release debian_version lsb-release localtime timezone
    locale.alias locale.conf protocols services gai.conf host.conf mime.types magic shells inputrc terminfo fonts
    ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates pki/ca-trust pki/tls/certs pki/tls/cert.pem
    pki/tls/openssl.cnf crypto-policies perl xml vim manpath.config groff maven/m2.conf maven/logging
""".split()  # noqa: SIM905
_ETC_BY_VERSION = ("python3", "java")
_ELSEWHERE = (
    "/var/cache/fontconfig",
    "/var/lib/ca-certificates",
    "/var/lib/vim",
    "/opt/pyca/cryptography/openssl/openssl.cnf",  # the OpenSSL in cryptography's wheels reads its settings there
)
_SYSTEM_PREFIXES = tuple(f"{directory}/" for directory in (*_SYSTEM, *_ELSEWHERE, "/etc"))
# Where tools keep tokens beside their programs, besides the names that the secrets guard knows.
_CREDENTIALS = """
    credentials credentials.toml config.toml auth.json settings.xml gradle.properties pip.conf .npmrc .condarc
    condarc condarc.d .mambarc uv.toml .yarnrc.yml .ssh .aws .gnupg .docker .kube etc/npmrc local/etc/npmrc
""".split()  # noqa: SIM905
# Conda files downloads under their addresses, tokens and all, and people keep keys in an environment's variables.
_CONDA_CREDENTIALS = ("pkgs", "conda-meta/state", "etc/conda/activate.d/env_vars.sh")
# Long listings that only the distribution writes to.
_PACKAGED = frozenset(f"{top}/{name}" for top in ("", "/usr") for name in ("bin", "sbin", "lib", "lib32", "lib64"))


class Runtime(Struct):
    directories: list[str] = []
    files: list[str] = []
    symlinks: dict[str, str] = {}
    split: list[str] = []  # directories whose entries are mounted one by one
    masks: dict[str, list[str]] = {}  # what is left out of each of `directories`
    secrets: list[str] = []  # what is left out of toolchains as a credential
    stand_ins: dict[str, str] = {}  # the text that takes the place of some of those
    layered: list[str] = []  # those of `directories` that take changes, in scratch space
    amendable: list[str] = []  # the same, but read-only and not empty where that fails

    def covers(self, path: str) -> bool:
        return paths.is_under_any(path, self.directories) or path in self.files


def system_paths() -> list[str]:
    tables = (*_ETC, *(name for name in names_in("/etc") if name.startswith(_ETC_BY_VERSION)))
    return list(filter(os.path.exists, (*_SYSTEM, *_ELSEWHERE, *(f"/etc/{name}" for name in tables))))


def is_system(path: str) -> bool:
    return f"{path}/".startswith(_SYSTEM_PREFIXES)


def credentials_in(directories: Iterable[str]) -> Iterator[str]:
    for directory in directories:
        if directory in _PACKAGED or paths.is_under(directory, "/etc") or not (names := set(names_in(directory))):
            continue
        yield from (path for name in names if has_secret_name(path := f"{directory}/{name}"))
        for name in (*_CREDENTIALS, *(_CONDA_CREDENTIALS if "conda-meta" in names else ())):
            if name.partition("/")[0] in names and os.path.lexists(path := f"{directory}/{name}"):
                if os.path.exists(f"{path}/__init__.py"):  # code about credentials, in an editable install
                    continue
                yield paths.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def assemble(
    routes: Collection[Trace],
    secrets: Iterable[str],
    hidden: Collection[str],
    mount_points: Collection[str],
    replaced: Collection[str],
) -> Runtime:
    """Mounts that show all of `routes`, and nothing that is secret or hidden.

    Covering a name with a mount would stop working if the host made it anew. So a secret is masked in its directory's
    overlay, and a directory that holds something hidden or a mount point is not mounted: its other entries are, one
    by one. Of a directory that is `replaced` by scratch, only what a route leads to is shown.
    """
    runtime = Runtime()
    reals = {route.real for route in routes}
    masked = {*secrets, *credentials_in(reals)}
    excluded = {*hidden, *masked}
    to_split = {directory for path in (*hidden, *mount_points, *replaced) for directory in paths.ancestors(path)}

    def show(path: str) -> None:
        try:
            mode = os.lstat(path).st_mode
            if path in excluded or path in replaced:
                return
            if stat.S_ISLNK(mode):
                runtime.symlinks[path] = os.readlink(path)
            elif stat.S_ISREG(mode):
                runtime.files.append(path)
            elif stat.S_ISDIR(mode) and path not in to_split:
                runtime.directories.append(path)
            elif stat.S_ISDIR(mode):
                names = sorted(os.listdir(path))
                runtime.split.append(path)
                for name in names:
                    show(paths.join(path, name))
        except (FileNotFoundError, PermissionError):
            return  # the caller can't see it either

    for real in sorted(reals):
        above = list(paths.ancestors(real))
        nearest = next((directory for directory in above if directory in reals or directory in replaced), None)
        if (nearest is None or nearest in replaced) and excluded.isdisjoint(above):
            show(real)
    for secret in sorted(masked):
        above = list(paths.ancestors(secret))
        if masked.isdisjoint(above) and (holder := next(filter(runtime.directories.__contains__, above), None)):
            runtime.masks.setdefault(holder, []).append(secret)
    hops = {link: text for route in routes for link, text in route.hops.items()}
    runtime.symlinks |= {link: text for link, text in hops.items() if not runtime.covers(link)}
    return runtime
