"""The runtime: what the worker may read at native speed, with no receipt but the launch's."""

import glob
import os
import stat
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct, field

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.guards.secrets import has_secret_name
from chio_sandbox.supervisor.links import trace

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
# Public settings that programs need in order to start, speak the locale and check certificates.
_ETC = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d os-release debian_version lsb-release localtime timezone
    locale.alias locale.conf protocols services gai.conf host.conf mime.types magic shells inputrc terminfo fonts
    ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates pki/ca-trust pki/tls/certs pki/tls/cert.pem
    pki/tls/openssl.cnf crypto-policies python3* java* perl xml vim manpath.config groff
""".split()  # noqa: SIM905
# Where tools keep tokens beside their programs, besides the names that the secrets guard knows.
_CREDENTIALS = """
    credentials credentials.toml config.toml auth.json settings.xml gradle.properties pip.conf .npmrc .condarc
    .yarnrc.yml .ssh .aws .gnupg .docker .kube etc/npmrc local/etc/npmrc
""".split()  # noqa: SIM905


class Runtime(Struct):
    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    split: list[str] = field(default_factory=list)  # folders whose entries are mounted one by one

    def covers(self, path: str) -> bool:
        return any(paths.is_under(path, folder) for folder in self.folders) or path in self.files


def system_paths() -> list[str]:
    etc = (path for name in _ETC for path in (glob.glob(f"/etc/{name}") if "*" in name else [f"/etc/{name}"]))
    return [path for path in (*_SYSTEM, *etc) if os.path.exists(path)]


def is_system(path: str) -> bool:
    return any(paths.is_under(path, folder) for folder in (*_SYSTEM, "/etc"))


def assemble(wanted: Iterable[str], hidden: Collection[str], mount_points: Collection[str]) -> Runtime:
    """Mounts that show all of `wanted` and none of `hidden`.

    A folder that holds something hidden is not mounted: its other entries are, one by one. Covering the hidden
    name instead would stop working if the host made it anew. Folders are split at mount points the same way.
    """
    runtime = Runtime()
    routes = [trace(path) for path in wanted]
    reals = {route.real for route in routes}
    excluded = {*hidden, *(secret for real in reals for secret in _credentials_in(real))}
    to_split = {folder for path in (*excluded, *mount_points) for folder in paths.ancestors(path)}

    def show(path: str) -> None:
        try:
            mode = os.lstat(path).st_mode
            if path in excluded:
                return
            if stat.S_ISLNK(mode):
                runtime.links[path] = os.readlink(path)
            elif stat.S_ISREG(mode):
                runtime.files.append(path)
            elif stat.S_ISDIR(mode) and path not in to_split:
                runtime.folders.append(path)
            elif stat.S_ISDIR(mode):
                names = sorted(os.listdir(path))
                runtime.split.append(path)
                for name in names:
                    show(paths.join(path, name))
        except (FileNotFoundError, PermissionError):
            return  # the caller can't see it either

    for real in sorted(reals):
        if not any(above in reals or above in excluded for above in paths.ancestors(real)):
            show(real)
    for route in routes:
        runtime.links |= {link: text for link, text in route.hops.items() if not runtime.covers(link)}
    return runtime


def _credentials_in(folder: str) -> Iterator[str]:
    try:
        names = [] if paths.is_under(folder, "/etc") else os.listdir(folder)
    except OSError:
        return
    yield from (path for name in names if has_secret_name(path := f"{folder}/{name}"))
    for name in _CREDENTIALS:
        if name.split("/")[0] in names and os.path.lexists(f"{folder}/{name}"):
            yield f"{folder}/{name}"
