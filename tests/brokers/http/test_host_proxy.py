"""Which proxy a request goes through. Nothing here is dialled."""

from urllib.parse import urlsplit

import pytest

from chio_sandbox.brokers.http import host_proxy


def proxy_for(url, environ):
    proxy = host_proxy.proxy_for(urlsplit(url).hostname, 443, False, environ)
    return proxy and f"{'https' if proxy.is_tls else 'http'}://{proxy}"


def test_the_hosts_proxy_is_used_except_for_local_and_exempt_hosts():
    environ = {"HTTPS_PROXY": "proxy.invalid:3128", "NO_PROXY": "other.invalid, .inside.invalid"}
    assert proxy_for("https://a.invalid/v1", environ) == proxy_for("https://notinside.invalid", environ)
    assert proxy_for("https://a.invalid/v1", environ) == "http://proxy.invalid:3128"
    for url in ("https://a.inside.invalid", "https://127.0.0.1:1", "https://localhost"):
        assert proxy_for(url, environ) is None
    assert proxy_for("https://a.invalid", environ | {"NO_PROXY": "*"}) is None
    assert proxy_for("https://192.0.2.7", environ | {"NO_PROXY": "192.0.2.0/24"}) is None


@pytest.mark.parametrize(
    "exempt", ["inside.invalid", "*.inside.invalid", "A.Inside.invalid:443", "x.invalid, .invalid"]
)
def test_no_proxy_takes_the_usual_spellings(exempt):
    assert proxy_for("https://a.inside.invalid", {"https_proxy": "proxy.invalid", "no_proxy": exempt}) is None


def test_an_https_proxy_has_its_usual_port():
    assert proxy_for("https://a.invalid", {"HTTPS_PROXY": "https://proxy.invalid"}) == "https://proxy.invalid:443"
