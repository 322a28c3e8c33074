"""The proxy that the host's own programs use. Its password goes to that proxy only, and is in no message."""

import base64
import contextlib
import ipaddress
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from chio_sandbox.errors import InputError
from chio_sandbox.kernel import network

_PORTS = {"http": 80, "https": 443}


class HostProxy(NamedTuple):
    host: str
    port: int
    headers: tuple[tuple[bytes, bytes], ...]
    is_tls: bool

    def __repr__(self) -> str:
        return network.show_target(self.host, self.port)


def proxy_for(host: str, port: int, is_plain: bool, environ: Mapping[str, str]) -> HostProxy | None:
    """`is_plain` is for an http:// request. Raises InputError if the setting can't be used."""
    name = "HTTP_PROXY" if is_plain else "HTTPS_PROXY"
    url = _setting(name, environ)
    if not url or _is_in(host, port, "localhost, 127.0.0.0/8, ::1") or is_exempt(host, port, environ):
        return None
    with contextlib.suppress(ValueError, InputError):  # their text may quote the password
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in _PORTS and parts.hostname and not parts.path.strip("/") + parts.query + parts.fragment:
            login = base64.b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
            headers = ((b"Proxy-Authorization", b"Basic " + login),) if parts.username else ()
            return HostProxy(
                network.normal_host(parts.hostname),
                parts.port or _PORTS[parts.scheme],
                headers,
                parts.scheme == "https",
            )
    raise InputError(f"the host's {name} can't be used", "write it as http[s]://[USER:PASSWORD@]HOST:PORT")


def is_exempt(host: str, port: int, environ: Mapping[str, str]) -> bool:
    return _is_in(host, port, _setting("NO_PROXY", environ))


def _setting(name: str, environ: Mapping[str, str]) -> str:
    return (environ.get(name.lower()) or environ.get(name, "")).strip()


def _is_in(host: str, port: int, listed: str) -> bool:
    """An entry is *, a domain, an address or a range of addresses, with or without a port."""
    for entry in re.findall(r"[^\s,]+", listed.lower()):
        if entry.count(":") == 1 or "]:" in entry:
            entry = entry.removesuffix(f":{port}")
        if entry == "*":
            return True
        if network.is_address(host):
            with contextlib.suppress(ValueError):
                if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                    return True
        elif f".{host}".endswith(f".{entry.strip('*.')}"):
            return True
    return False
