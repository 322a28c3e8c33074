"""Hosts, the patterns that grant them, and the addresses that no name or wildcard grants.

Every host has one normal form, and a spelling that resolvers could read in two ways has none.
`ipaddress` is imported late, since most runs have no network.
"""

import re
from functools import cache
from typing import TYPE_CHECKING

from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths

if TYPE_CHECKING:
    from ipaddress import IPv4Network, IPv6Network

WEB_PORTS = (80, 443)  # what a target without a port stands for
LOCALHOST = ("localhost", "127.0.0.1", "::1")  # three spellings of one host
HOSTNAME = "chio-sandbox"  # the worker's own
UNIX = "unix:"  # with a path after it, this is a host too, whose only port is 0

# Where distributions keep their certificate authorities.
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)

_MAX_NAME = 253
_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
_NUMBER = r"[0-9]+|0x[0-9a-f]*"
_NOT_PUBLIC = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
    168.63.129.16/32
    ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20
"""  # The lone address is Azure's channel to its own machines.
_NAT64_PREFIX = 0x0064_FF9B << 64


def parse_target(text: str) -> tuple[str, int | None]:
    """HOST[:PORT] as a user grants it, or unix:PATH."""
    if is_socket(text):
        path = paths.normalise(text.removeprefix(UNIX))
        if not path or len(path) > 1024 or "*" in path or not path.isprintable():
            raise InputError(f"{text[:80]!r} is not a socket's path", "name one socket, with no wildcard")
        return UNIX + path, 0
    if re.match(rf"[./~]*/|{UNIX}\D", text):
        raise InputError(f"{text[:80]!r} is not a host", "write a Unix socket as unix:/PATH or unix:./PATH")
    if url := re.match(r"[A-Za-z][A-Za-z0-9+.-]*://(?:[^/?#]*@)?([^/?#]*)", text):
        raise InputError("a host is expected, not a URL", f"write {url[1][:_MAX_NAME]!r}")
    host, port = split_target(text)
    return normal_host(host, wildcards=True), port


def split_target(text: str) -> tuple[str, int | None]:
    if "@" in text:  # not quoted, since it may hold a password
        raise InputError("a host can't have a user name or a password", "leave out all up to the @")
    if bracketed := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    elif ":" in text:
        raise InputError(f"{text[:80]!r} is not HOST[:PORT]", "put an IPv6 address in brackets, as in [::1]:8080")
    else:
        host, port = text, None
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise InputError(f"{port[:80]!r} is not a port", "give one number from 1 to 65535")
    return host, None if port is None else int(port)


def normal_host(text: str, wildcards: bool = False) -> str:
    """Lower case, with no trailing dot. An IPv6 address comes and goes without brackets."""
    if not text.isascii():
        raise InputError(f"{text[:80]!r} is not ASCII", "write the name in its xn-- form, as clients send it")
    if ":" in text:
        return _normal_address(text)
    host = text.lower().removesuffix(".")
    labels = host.split(".")
    if wildcards and "*" in host and (re.fullmatch(_NUMBER, labels[-1]) or (labels[1:] and labels[-1] == "*")):
        raise InputError(f"{text[:80]!r} ends in a wildcard or a number", "name a domain, as in '*.example.com'")
    if re.fullmatch(_NUMBER, labels[-1]):  # resolvers read 127.1, 0x7f000001 and 0177.0.0.1 as addresses
        return _normal_address(host)
    if wildcards and any("*" in label and label != "*" for label in labels):
        raise InputError(
            f"{text[:80]!r} has a wildcard inside a label", "use it for a whole one, as in '*.example.com'"
        )
    if len(host) > _MAX_NAME or not all(re.fullmatch(_LABEL, part) or (wildcards and part == "*") for part in labels):
        raise InputError(f"{text[:80]!r} is not a host", "give a name such as pypi.org, or one address")
    return host


def is_socket(host: str) -> bool:
    return host.startswith(f"{UNIX}/")


def show_target(host: str, port: int | None) -> str:
    if is_socket(host):
        return host
    return (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")


def ports(port: int | None) -> tuple[int, ...]:
    return WEB_PORTS if port is None else (port,)


def is_address(host: str) -> bool:
    """Whether `host`, which must be in normal form, is an IP address."""
    return not is_socket(host) and (":" in host or host.rpartition(".")[2].isdigit())


def host_matches(pattern: str, host: str) -> bool:
    """A first `*` stands for one or more labels, and any other for exactly one.

    No wildcard matches localhost or an address, except that a lone `*` matches public addresses.
    """
    return "*" not in host and pattern_within(host, pattern)


def pattern_within(inner: str, outer: str) -> bool:
    """Whether `outer` matches every host that `inner` does."""
    if is_socket(inner):
        return inner == outer
    if inner in LOCALHOST:
        return outer in LOCALHOST
    if is_address(inner):
        return inner == outer or (outer == "*" and is_public(inner))
    labels, wanted = inner.split("."), outer.split(".")
    if len(labels) < len(wanted) or (len(labels) > len(wanted) and wanted[0] != "*"):
        return False
    return all(want in ("*", label) for want, label in zip(wanted, labels[-len(wanted) :], strict=True))


def needs_naming(host: str, address: str) -> bool:
    """Whether dialling `address` for `host` needs a grant of that address too."""
    if host == address or (host == "localhost" and (address == "::1" or address.startswith("127."))):
        return False
    return not is_public(address)


def is_public(address: str) -> bool:
    """Whether `address` is public. An IPv4 address embedded in IPv6 is judged as IPv4. Malformed is not public."""
    from ipaddress import IPv4Address, IPv6Address, ip_address

    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    if isinstance(parsed, IPv6Address):
        translated = IPv4Address(int(parsed) & 0xFFFFFFFF) if int(parsed) >> 32 == _NAT64_PREFIX else None
        parsed = parsed.ipv4_mapped or parsed.sixtofour or translated or parsed
    return "%" not in address and not any(parsed in network for network in _not_public())


def _normal_address(text: str) -> str:
    from ipaddress import IPv6Address, ip_address

    if "%" in text:
        raise InputError(f"{text[:80]!r} has a zone, which a grant can't name", "use an address that needs none")
    try:
        parsed = ip_address(text)
    except ValueError:
        raise InputError(f"{text[:80]!r} is not a plain address", "write it like 192.0.2.1 or [2001:db8::1]") from None
    return str((isinstance(parsed, IPv6Address) and parsed.ipv4_mapped) or parsed)


@cache
def _not_public() -> "list[IPv4Network | IPv6Network]":
    """Our own list, because what `is_global` says differs between Python versions."""
    from ipaddress import ip_network

    return [ip_network(text) for text in _NOT_PUBLIC.split()]
