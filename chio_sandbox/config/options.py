"""chio-run's options, defined once. The parser, help, completion, chioctl and the docs all read this table."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, get_args

from msgspec import Struct

from chio_sandbox.errors import InputError


class OptionSpec(Struct, frozen=True):
    metavar: str  # empty for a switch
    help: str
    short: str = ""
    inside: bool = False  # whether a worker may give it for a sub-worker
    outside: bool = True
    once: bool = False  # letting the last one win would silently drop the other's rules
    argument: str = ""  # its name in the Python API, if that differs


_Many = tuple[str, ...]
_Text = str | None
_Number = str | int | None


class RunOptions(Struct, frozen=True, kw_only=True):
    """As they were given. `settings.from_options` checks the values."""

    workspace: Annotated[
        _Text,
        OptionSpec(
            "DIR", "Default: the nearest directory with chio.toml, the git top level, or here.", argument="folder"
        ),
    ] = None
    allow: Annotated[
        _Many,
        OptionSpec(
            "RES:OPS",
            "Grant read or write. Any /workspace entry replaces the default, /workspace:read,write.",
            inside=True,
            argument="resources",
        ),
    ] = ()
    model: Annotated[
        _Many, OptionSpec("ROUTE", "Grant a model route: openai, anthropic, gemini or yours.", inside=True)
    ] = ()
    tool: Annotated[_Many, OptionSpec("SERVER[/TOOL]", "Grant an MCP server's tools, or one.", inside=True)] = ()
    credential: Annotated[
        _Many, OptionSpec("NAME", "Grant a token's use, unseen: github, gitlab, pypi, npm or yours.", inside=True)
    ] = ()
    net: Annotated[
        _Many, OptionSpec("HOST[:PORT]", "Grant a host, or unix:PATH. Default ports: 80 and 443.", inside=True)
    ] = ()
    publish: Annotated[_Many, OptionSpec("[HOSTPORT:]PORT", "Open a port of the worker's on the host's loopback.")] = ()
    read: Annotated[_Many, OptionSpec("PATH", "Grant reading a further host path.", short="-r")] = ()
    write: Annotated[_Many, OptionSpec("PATH", "Grant reading and writing a further host path.", short="-w")] = ()
    resource: Annotated[_Many, OptionSpec("RES=DIR", "Declare a resource without granting it.")] = ()
    budget: Annotated[
        _Text, OptionSpec("USD", "The most that model calls may cost. A priced route needs one.", inside=True)
    ] = None
    expires: Annotated[
        _Text,
        OptionSpec("TIME", "The grant's lifetime. Default: 8h, or its parent's.", inside=True, argument="expires_in"),
    ] = None
    max_calls: Annotated[_Number, OptionSpec("N", "Refuse every call after the first N.", inside=True)] = None
    delegable: Annotated[bool, OptionSpec("", "Let the holder hand parts of the grant on.", inside=True)] = False
    require_proof: Annotated[bool, OptionSpec("", "Have the agent's key sign every call.", inside=True)] = False
    share: Annotated[
        _Number,
        OptionSpec(
            "BPS",
            "Reserve this much of the parent's 10000, and as much of its budget.",
            inside=True,
            outside=False,
            argument="share_bps",
        ),
    ] = None
    grant: Annotated[_Text, OptionSpec("FILE|ID", "Use a grant issued earlier, in place of a new one.")] = None
    agent: Annotated[_Text, OptionSpec("NAME", "Who runs. Default: default, or the grant's agent.", inside=True)] = None
    profile: Annotated[_Text, OptionSpec("NAME", "Allow only this profile's tools.", inside=True, once=True)] = None
    gate: Annotated[_Many, OptionSpec("TIER=ANSWER", "For a tier of tools: allow, ask or deny.")] = ()
    no_guard: Annotated[
        _Many, OptionSpec("NAME", "Switch off a guard: secrets or host-executed.", argument="no_guards")
    ] = ()
    runner: Annotated[_Text, OptionSpec("NAME", "Use a ready-made set-up.", once=True)] = None
    sign_in: Annotated[
        bool, OptionSpec("", "Let the runner's agent sign in to a subscription. Its token is then inside; no budget.")
    ] = False
    config: Annotated[_Text, OptionSpec("FILE", "Read further settings from a TOML file.", once=True)] = None
    ask: Annotated[bool, OptionSpec("", "Have a refused path or host wait for your answer.")] = False
    approval_timeout: Annotated[_Text, OptionSpec("TIME", "How long a call waits for approval. Default: 5m.")] = None
    fork: Annotated[bool, OptionSpec("", "Work on a fork of the project, for 'chioctl diff' and 'apply'.")] = False
    in_fork: Annotated[_Text, OptionSpec("ID", "Work in an existing fork: its id, or 'last'.", argument="fork")] = None
    resume: Annotated[
        _Text, OptionSpec("RUN", "Go on with a run, or 'last': its fork, options, home, conversation and budget.")
    ] = None
    runtime: Annotated[_Many, OptionSpec("PATH", "Show a tool's files read-only, with no receipts.")] = ()
    env: Annotated[_Many, OptionSpec("NAME[=VALUE]", "Pass a variable on, or set one.", inside=True)] = ()
    home: Annotated[_Text, OptionSpec("NAME", "Keep the worker's HOME between runs in this workspace.")] = None
    memory: Annotated[_Number, OptionSpec("SIZE", "End the run if it uses more, such as 2G.", inside=True)] = None
    pids: Annotated[_Number, OptionSpec("N", "Limit processes and threads. Default: 4096.", inside=True)] = None
    timeout: Annotated[_Text, OptionSpec("TIME", "End the run after this long, with status 124.", inside=True)] = None
    backend: Annotated[
        _Text, OptionSpec("NAME", "Confine by namespaces or seccomp. Default: auto, as the host allows.")
    ] = None
    labels: Annotated[_Many, OptionSpec("KEY=VALUE", "Sign this into the run's log, for auditors to filter by.")] = ()
    receipts: Annotated[_Text, OptionSpec("FILE", "Also write this run's log there, as JSON Lines.")] = None
    plan: Annotated[bool, OptionSpec("", "Print the grant, view and limits, and run nothing.")] = False
    fail_on_deny: Annotated[bool, OptionSpec("", "Exit 1 if the command succeeded but a call was refused.")] = False
    quiet: Annotated[bool, OptionSpec("", "Print no summary.", short="-q", inside=True)] = False
    version: Annotated[bool, OptionSpec("", "Show the version and exit.")] = False
    help: Annotated[bool, OptionSpec("", "Show the options and exit.", short="-h", inside=True)] = False
    command: tuple[str, ...] = ()

    # No command line sets the rest.
    from_api: bool = False  # messages then name arguments, and a grant can't move the run into a fork
    cwd: str | None = None
    document: tuple[dict[str, Any], str] | None = None  # settings, and the directory that their paths start from
    ignores_granting_files: bool = False  # only `allow`, `read` and `write` say what is granted
    implied: tuple[str, ...] = ()  # the options that --resume has filled in, and nobody typed

    def given(self) -> list[str]:
        """The names of the options that don't have their default value."""
        return [name for name in OPTIONS if getattr(self, name) != getattr(_DEFAULTS, name)]

    def label(self, name: str) -> str:
        """What the caller knows an option as, for messages."""
        return (OPTIONS[name].argument or name) if self.from_api else (OPTIONS[name].short or flag(name))


OPTIONS: dict[str, OptionSpec] = {
    name: spec
    for name, hint in RunOptions.__annotations__.items()
    for spec in get_args(hint)
    if isinstance(spec, OptionSpec)
}
_DEFAULTS = RunOptions()


def flag(name: str) -> str:
    return "--label" if name == "labels" else "--" + name.replace("_", "-")  # `label` is a method's name


def spellings(name: str) -> list[str]:
    return list(filter(None, (OPTIONS[name].short, flag(name))))


def synopsis(name: str) -> str:
    """Such as "-r, --read PATH"."""
    return f"{', '.join(spellings(name))} {OPTIONS[name].metavar}".rstrip()


def is_repeatable(name: str) -> bool:
    return isinstance(getattr(_DEFAULTS, name), tuple)


def parse(words: Sequence[str], inside: bool = False) -> RunOptions:
    """The command starts after "--", or at the first word that is no option. `inside` adds a sub-worker's options.

    argparse would refuse a value that starts with a dash, and getopt would take an abbreviation.
    """
    known = {each: name for name, spec in OPTIONS.items() if spec.outside or inside for each in spellings(name)}
    given: dict[str, Any] = {}
    rest = iter(words)
    for word in rest:
        if word in ("-", "--") or not word.startswith("-"):
            given["command"] = [*rest] if word == "--" else [word, *rest]
            break
        for spelling, attached in _options_in(word, known):
            spec = OPTIONS[name := known[spelling]]
            if not spec.metavar:
                if attached is not None:
                    raise _usage_error(f"{spelling} takes no value")
                given[name] = True
            elif (value := next(rest, None) if attached is None else attached) is None:
                raise _usage_error(f"{spelling} needs a value, as in {spelling} {spec.metavar}")
            elif is_repeatable(name):
                given.setdefault(name, []).append(value)
            elif spec.once and name in given:
                raise InputError(f"{spelling} is given more than once", "keep one")
            else:
                given[name] = value
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    return RunOptions(**given)


def _options_in(word: str, known: dict[str, str]) -> Iterator[tuple[str, str | None]]:
    """Each option, with the value that is attached to it, as in --net=pypi.org or -qrdata."""
    if word.startswith("--"):
        spelling, equals, value = word.partition("=")
        yield _require_known(spelling, known), value if equals else None
        return
    for end, letter in enumerate(word[1:], 2):
        spelling = _require_known(f"-{letter}", known)
        if OPTIONS[known[spelling]].metavar:
            yield spelling, word[end:] or None
            return
        yield spelling, None


def _require_known(spelling: str, known: dict[str, str]) -> str:
    if spelling in known:
        return spelling
    from difflib import get_close_matches

    for close in get_close_matches(spelling[:80], known, n=1):
        raise InputError(f"unknown option {spelling[:80]}", f"did you mean {close}?")
    raise _usage_error(f"unknown option {spelling[:80]}")


def _usage_error(cause: str) -> InputError:
    return InputError(cause, "see 'chio-run --help'")
