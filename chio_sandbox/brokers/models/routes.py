"""Where model calls go, and on what terms."""

from collections.abc import Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from chio_sandbox.errors import InputError

PLACEHOLDER_KEY = "chio-sandbox-holds-the-key"

# Each API's own server, the variable that moves it, and the variable that holds its key.
_HOMES = {
    "openai": ("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "gemini": ("https://generativelanguage.googleapis.com", "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
}
APIS = tuple(_HOMES)
_TABLES = ("prices", "fallback_prices", "ceilings", "multipliers")


class Tier(Struct, frozen=True):
    """Nano-dollars for a million tokens. They apply to the whole of a call whose input is over `above` tokens."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_long: int  # for an entry that is kept an hour or more
    above: int = 0


class Price(Struct, frozen=True):
    tiers: tuple[Tier, ...]  # in rising order of `above`
    web_search: int | None = None  # nano-dollars for each

    @property
    def is_free(self) -> bool:
        return not any(t.input or t.output or t.cache_read or t.cache_write or t.cache_write_long for t in self.tiers)


class Route(Struct, frozen=True):
    name: str
    api: str = ""
    base_url: str = ""
    key_env: str = ""  # never the key itself; empty for a server that needs none
    allow: tuple[str, ...] = ("*",)
    price: Price | None = None
    prices: dict[str, Price] = field(default_factory=dict)  # by model or pattern; they go before `price`
    fallback_prices: dict[str, Price] = field(default_factory=dict)  # for models that the price table lacks
    ceilings: dict[str, int] = field(default_factory=dict)  # nano-dollars to hold for a feature that has no bound
    multipliers: dict[str, int] = field(default_factory=dict)  # billionths, by mode, such as "speed=fast"
    max_output_tokens: int | None = None
    cap_field: str = ""
    timeout: float = 600  # seconds for which the provider may be silent
    source: str = ""  # the settings file that gave base_url
    stated: frozenset[str] = frozenset()  # the fields that its table of settings gave


def combined(environ: Mapping[str, str], declared: Iterable[Route]) -> dict[str, Route]:
    """Every route, given the [models.NAME] tables of all settings files, earliest first."""
    # Where the user's own clients send the key is where it belongs.
    homes = {
        api: Route(api, api, (environ.get(moved) or url).rstrip("/"), key_env)
        for api, (url, moved, key_env) in _HOMES.items()
    }
    routes = dict(homes)
    for route in sorted(declared, key=lambda route: route.name == "default"):
        earlier = _default(routes, environ) if route.name == "default" else routes.get(route.name, Route(route.name))
        routes[route.name] = _overlaid(earlier, route, homes)
    return {**routes, "default": _default(routes, environ)}


def variables(routes: Mapping[str, Route], origin: str) -> dict[str, str]:
    """Of several routes with one API, the usual variables lead to "default", else to the built-in, else the first."""
    found = {"CHIO_MODELS_URL": origin} if routes else {}
    for route in sorted(routes.values(), key=lambda route: (route.name != "default", route.name != route.api)):
        url = f"{origin}/{route.name}"
        addresses = {  # the second of each is LiteLLM's
            "openai": {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_BASE": f"{url}/v1"},
            "anthropic": {"ANTHROPIC_BASE_URL": url},
            "gemini": {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_BASE": f"{url}/v1beta"},
        }
        found = {**addresses[route.api], _HOMES[route.api][2]: PLACEHOLDER_KEY} | found
    return found


def host_variables(routes: Mapping[str, Route]) -> list[str]:
    return [route.key_env for route in routes.values()]


def host_of(route: Route) -> str:
    from urllib.parse import urlsplit

    return (urlsplit(route.base_url).hostname or "").rstrip(".")


def is_at_openai(route: Route) -> bool:
    return f".{host_of(route)}".endswith(".api.openai.com")


def is_at_openai_region(route: Route) -> bool:
    return is_at_openai(route) and host_of(route) not in ("api.openai.com", "mtls.api.openai.com")


def is_priced(route: Route) -> bool:
    if route.price is None:
        return True
    return any(route.ceilings.values()) or not all(price.is_free for price in (route.price, *route.prices.values()))


def unusable(route: Route, environ: Mapping[str, str]) -> InputError | None:
    subject = f"the model route {route.name}"
    if not route.base_url:
        return InputError(f"{subject} leads nowhere", f"give api or base_url under [models.{route.name}]")
    if fault := url_fault(route.base_url):
        return InputError(f"{subject} takes its address from {_HOMES[route.api][1]}, which {fault}")
    if route.api == "gemini" and route.base_url.endswith(("/v1", "/v1beta", "/v1beta/openai")):
        return InputError(
            f"{subject} speaks Gemini's API, whose address has no version at its end",
            f'remove that, or add api = "openai" under [models.{route.name}]',
        )
    key = key_of(route, environ)
    if route.key_env and not key:
        return InputError(
            f"{subject} needs an API key, and {route.key_env} is not set",
            "export it, or use a runner's --sign-in for a subscription",
        )
    if not (key.isascii() and key.isprintable()):
        return InputError(f"{route.key_env} holds characters that no API key has", "copy the key again")
    return None


def key_of(route: Route, environ: Mapping[str, str]) -> str:
    return environ.get(route.key_env, "").strip() if route.key_env else ""


def url_fault(url: str, example: str = "http://127.0.0.1:8080/v1") -> str | None:
    """The URL is never quoted, since it may hold a password."""
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not url.isprintable() or " " in url:
        return f"is not an http or https address; write it like {example}"
    if "@" in parts.netloc or "?" in url or "#" in url:
        return "has a user name, a query or a fragment; remove it, and name the key's variable with key_env"
    return None


def _default(routes: Mapping[str, Route], environ: Mapping[str, str]) -> Route:
    if "default" in routes:
        return routes["default"]
    ready = (routes[api] for api in APIS if key_of(routes[api], environ) or not routes[api].key_env)
    return replace(next(ready, routes["openai"]), name="default")


def _overlaid(earlier: Route, later: Route, homes: Mapping[str, Route]) -> Route:
    if later.base_url:
        # Another server gets neither the key nor the prices that were meant for the one before it.
        api = later.api or (later.name if later.name in homes else "openai")
        earlier = Route(later.name, api, fallback_prices=earlier.fallback_prices, source=later.source)
    elif later.api and later.api != earlier.api:
        earlier = replace(homes[later.api], name=later.name)
    changes = {name: getattr(later, name) for name in later.stated}
    return replace(earlier, **changes | {name: getattr(earlier, name) | getattr(later, name) for name in _TABLES})
