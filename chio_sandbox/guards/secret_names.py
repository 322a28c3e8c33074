"""What a file's name says about whether it holds a credential."""

import re
from enum import IntEnum
from functools import lru_cache


class Suspicion(IntEnum):
    NONE = 0
    SETTINGS = 1  # any config file: only an unmistakable credential counts
    LOGINS = 2  # settings in which people keep passwords: any literal one counts
    VAULT = 3  # like LOGINS, and a random value under any name counts too
    KEYS = 4  # like LOGINS, and the name may not be a hard link or symlink to an ordinary file
    SECRET = 5  # the name is enough


HOLDERS = ("/.ssh", "/.aws", "/.docker", "/.kube", "/.cargo", "/.streamlit")

CODE = frozenset(
    """c h cc cpp hpp cs go rs java kt scala swift py pyi pyc js jsx mjs ts tsx map rb php css html md rst o a d so
    class jar rlib rmeta png jpg gif svg""".split()  # noqa: SIM905
)

_TELLING = re.compile("env|secret|credentials|settings|config|id_|netrc")
_FORMATS = frozenset("json jsonc json5 yml yaml toml ini cfg conf config cnf properties xml plist hcl".split())  # noqa: SIM905
_SCRIPTS = frozenset("py sh js ts cjs cts mjs mts php rb".split())  # noqa: SIM905
_SSH_KEYS = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
_SECRETS = frozenset(
    """.env .envrc .dev.vars .netrc _netrc .pypirc .pgpass .git-credentials .htpasswd .vault-token .s3cfg
    id_rsa id_dsa id_ecdsa id_ed25519 id_rsa_sk id_dsa_sk id_ecdsa_sk id_ed25519_sk""".split()  # noqa: SIM905
)
_SECRET_STARTS = (".env.", ".env_", ".env~", ".env ", ".env-")
_SECRET_ENDINGS = (".env", ".key", ".p12", ".pfx", ".jks", ".keystore", ".ppk")
_KEYS = (".npmrc", ".yarnrc.yml", "credentials.json")
_JSON_KEY_STARTS = ("serviceaccount", "service-account", "service_account", "client_secret")
_VAULTS = (".secret", ".secrets", ".credentials", ".token")
_VAULT_WORDS = tuple(
    word + plural for word in ("secret", "credential", "token", "apikey", "api_key", "api-key") for plural in ("", "s")
)
_LOGINS = frozenset(
    """pip.conf pip.ini auth.json auth.toml my.cnf .my.cnf .pg_service.conf nuget.config rclone.conf .dockercfg .boto
    .databrickscfg gradle.properties local.properties key.properties keystore.properties signing.properties
    settings.xml uv.toml .uv.toml bunfig.toml .bunfig.toml credentials go.env""".split()  # noqa: SIM905
).union(
    f".{tool}{ending}"
    for tool in ("yarn", "conda", "mamba", "terraform", "sentrycli", "curl", "wget", "flask")
    for ending in ("rc", "env")
)
_LOGIN_ENDINGS = (".tfvars", ".tfvars.json", ".tfstate", ".tfbackend", ".kubeconfig")
_SETTINGS_WORDS = ("secret", "secrets", "credentials", "env", "settings", "config")
_IN_HOLDERS = (
    *("/.streamlit/secrets.toml", "/.aws/credentials", "/.docker/config.json", "/.kube/config"),
    *("/.cargo/credentials", "/.cargo/credentials.toml"),
)
_HARMLESS = r"""(?x) ( [/._-](example|sample|template|tmpl|dist|defaults|schema)(\.(env|json|ya?ml|[jt]s))?
        | \.(pub|md|rst|d\.[cm]?ts) | /\.ssh/(known_hosts|config) )\Z"""
# What editors, file managers, merge tools and people add to the name of a copy.
_COPY_MARK = re.compile(
    r"""\A(?: \# | copy\ (?:\(\d+\)\ )?of\  )
      | (?: [~\#] | [._ -]{1,3} (?: bak|bk|bkp|backup|old|orig|original|save|saved|tmp|temp|new|prev|copy|rej|sw[a-p]|un
                                  | dpkg-old|rpmsave|~?\d[\dtz:]{0,20} )
          | \ ?\([^()]{1,80}\) )\Z""",
    re.VERBOSE,
)
_MAX_MARKS = 8
# In these a JSON or YAML file is named after the page or module that it describes, as in locales/en/auth.json.
_DESCRIPTION = r"""(?x) / (?: (?:_?locales?|i18n|l10n|langs?|translations?) / [a-z]{2} (?:[_-]\w+)? /
          | \.mypy_cache/ (?:[^/]++/){1,12} )
        [^/]+ \.(?:json|ya?ml) \Z"""


def suspicion_of(path: str) -> Suspicion:
    """A backup is as suspect as its original."""
    directory, _, name = path.lower().rpartition("/")
    is_code_or_program = name.rpartition(".")[2] in CODE or "." not in name
    if is_code_or_program and not (directory.endswith("/.ssh") or _TELLING.search(name)):
        return Suspicion.NONE  # every open is judged, and most end here
    found, original = _of_copy(directory[directory.rindex("/") :] if directory.endswith(HOLDERS) else "", name)
    if name.endswith((".swp", ".swo", ".un~")) and not name.startswith(".env."):  # vim hides its files with a dot
        found = max(found, suspicion_of(f"{directory}/{name.removeprefix('.').rpartition('.')[0]}"))
    if not found:
        return found
    if "/.git/" in path and (found is not Suspicion.SECRET or "/refs/" in path[path.index("/.git/") :]):
        return Suspicion.NONE  # git's settings have a check of their own, and a branch may be called anything
    if found > Suspicion.SETTINGS and re.search(_HARMLESS, f"{directory}/{original}"):
        return Suspicion.SETTINGS  # people do paste a real token into an example
    if Suspicion.SETTINGS < found < Suspicion.SECRET and re.search(_DESCRIPTION, f"{directory}/{original}"):
        return Suspicion.SETTINGS
    return found


@lru_cache(maxsize=2048)
def _of_copy(holder: str, name: str) -> tuple[Suspicion, str]:
    """The highest suspicion as the marks of a copy come off, and the name that is left. `holder` may be empty."""
    found = _of_name(holder, name)
    for _ in range(_MAX_MARKS):
        name, marks = _COPY_MARK.subn("", name)
        if not marks:
            break
        found = max(found, _of_name(holder, name))
    return found, name


def _of_name(holder: str, name: str) -> Suspicion:
    if holder == "/.ssh" or f"{holder}/{name}" in _IN_HOLDERS:
        return Suspicion.SECRET
    stem, dot, suffix = name.rpartition(".")
    if name in _SECRETS or name.startswith(_SECRET_STARTS):
        return Suspicion.SECRET
    if stem and name.endswith(_SECRET_ENDINGS) and name != "go.env":
        return Suspicion.SECRET
    if name in _KEYS or name.endswith((".pem", ".p8", ".asc")) or (name.startswith(_SSH_KEYS) and not dot):
        return Suspicion.KEYS
    if name.endswith(".json") and name.startswith(_JSON_KEY_STARTS):
        return Suspicion.KEYS
    if name in _VAULTS or ((suffix in _FORMATS or suffix == "txt") and _is_vault(stem)):
        return Suspicion.VAULT
    if name in _LOGINS or name.endswith(_LOGIN_ENDINGS) or _ends_in_word(name, ("mcp.json", "mcp_config.json")):
        return Suspicion.LOGINS
    if name.startswith("kubeconfig"):
        return Suspicion.NONE if suffix in CODE else Suspicion.LOGINS  # kubeconfig.go is only about logins
    if name == "config" or (dot and suffix in _FORMATS) or (name.endswith("rc") and re.fullmatch(r"\.[a-z.]+rc", name)):
        return Suspicion.SETTINGS
    is_script = suffix in _SCRIPTS and not name.startswith("test_")
    is_settings = is_script and _ends_in_word(stem.removesuffix(".local"), _SETTINGS_WORDS)
    return Suspicion.SETTINGS if is_settings else Suspicion.NONE


def _is_vault(stem: str) -> bool:
    """As in my-secrets, or secrets.production."""
    before, _, stage = stem.rpartition(".")
    is_stage = stage.isascii() and stage.isalpha()
    return _ends_in_word(stem, _VAULT_WORDS) or (is_stage and _ends_in_word(before, _VAULT_WORDS))


def _ends_in_word(text: str, words: tuple[str, ...]) -> bool:
    return text.endswith(words) and f".{text}".endswith(tuple(mark + word for word in words for mark in "._-"))
