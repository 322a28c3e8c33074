"""Taking a server's credentials out of what it says. This stops an echo, not a server that wants to leak."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from chio_sandbox.brokers.tools.servers import ToolServer

REDACTED = "[redacted]"

_SHORTEST, _SHORTEST_IF_NAMED_SO = 8, 4
_NAMED_AS_SECRET = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_HARMLESS = re.compile("HOME|PATH|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LC_[A-Z]+|XDG_[A-Z_]+")


class Scrubber:
    def __init__(self, server: ToolServer, variables: Mapping[str, str]) -> None:
        replacements: dict[str, str] = {}
        for secret in filter(None, _secrets(server, variables)):
            raw = secret.encode(errors="surrogateescape")
            spellings = (secret, json.dumps(secret)[1:-1], quote(raw, safe=""), quote_plus(raw))
            # As long as what it replaces, so that base64 stays valid.
            replacements |= {form: "X" * len(form) for form in _within_base64(raw) if len(form) >= _SHORTEST}
            replacements |= dict.fromkeys(spellings, REDACTED)
        self._replacements = sorted(replacements.items(), key=lambda pair: -len(pair[0]))

    def text(self, text: str) -> str:
        for form, replacement in self._replacements:
            text = text.replace(form, replacement)
        return text

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        return value


def _secrets(server: ToolServer, variables: Mapping[str, str]) -> Iterator[str]:
    if server.token_env:
        yield variables.get(server.token_env, "").strip()
    pairs = re.findall("[?&]([^=&]+)=([^&]+)", server.url or "")
    yield from (unquote(value) for name, value in pairs if _NAMED_AS_SECRET.search(name) and len(value) >= _SHORTEST)
    for name, is_given, value in (entry.partition("=") for entry in server.env):
        value = (value if is_given else variables.get(name, "")).strip()
        if _NAMED_AS_SECRET.search(name):
            if len(value) >= _SHORTEST_IF_NAMED_SO and value.lower() not in ("true", "false", "none"):
                yield value
        elif not is_given and not _HARMLESS.fullmatch(name) and len(value) >= _SHORTEST:
            yield value
        yield from map(unquote, re.findall(rf"://[^/:@]*:([^/@]{{{_SHORTEST},}})@", value))


def _within_base64(secret: bytes) -> Iterator[str]:
    """The characters that depend on the secret alone, for each of the three places where it can start."""
    for lead, skipped in enumerate((0, 2, 3)):
        encoded = base64.b64encode(bytes(lead) + secret).decode()[skipped : (lead + len(secret)) * 4 // 3]
        yield from (encoded, encoded.replace("+", "-").replace("/", "_"))
