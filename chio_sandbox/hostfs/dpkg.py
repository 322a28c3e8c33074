"""Which package each file in /etc belongs to, by the records of Debian and its kin."""

import os
import re

from msgspec import Struct

from chio_sandbox.hostfs.host_files import whole_of

_STATUS = "/var/lib/dpkg/status"
_GENERATED = "/var/lib/ucf/registry"  # the files that a package makes as it is installed


class OwningPackage(Struct, frozen=True):
    package: str
    section: str
    md5: str | None = None  # of the file as the package ships it


def owners() -> dict[str, OwningPackage]:
    """Empty on a host without dpkg."""
    generated: dict[str, list[str]] = {}
    for package, path in re.findall(r"(?m)^(\S+)\s+(/.+)$", whole_of(_GENERATED)):
        generated.setdefault(package, []).append(path)
    found: dict[str, OwningPackage] = {}
    for record in whole_of(os.path.realpath(_STATUS)).split("\n\n"):
        package = record.partition("\n")[0].removeprefix("Package: ")
        shipped = record.partition("\nConffiles:")[2]
        if shipped or package in generated:
            section = record.partition("\nSection: ")[2].partition("\n")[0].rpartition("/")[2]
            found |= dict.fromkeys(generated.get(package, ()), OwningPackage(package, section))
            for path, md5 in re.findall(r"\n (/.+) ([0-9a-f]{32})\b", shipped):
                found[path] = OwningPackage(package, section, md5)
    return found
