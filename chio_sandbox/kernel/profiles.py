"""Profiles and tiers, which narrow by tool. A tool's name is like fs.read, models.default or tools.tracker.list."""

from collections.abc import Collection, Iterable, Mapping

from chio_sandbox.kernel.calls import Action, Call

TIERS = ("read_only", "standard_change", "normal_change")
VERDICTS = ("allow", "ask", "deny")  # each is narrower than the one before

_BUILT_IN_TIERS = {"fs.read": "read_only", "fs.write": "standard_change"}


def tools_of(call: Call) -> list[str]:
    """The tools that a call uses. A launch and a name look-up use none."""
    if call.touches:
        return list({f"fs.{touch.access}": None for touch in call.touches if touch.action is not Action.SEE})
    return [] if call.server == "process" else [f"{call.server}.{call.tool}"]


def objection(tool: str, names: Iterable[str], profiles: Mapping[str, Collection[str]]) -> str | None:
    for name in names:
        entries = profiles.get(name, ())
        if tool not in entries and not any(entry.endswith(".*") and tool.startswith(entry[:-1]) for entry in entries):
            return f"{tool} is not in the profile {name}"
    return None


def excluding(entries: Collection[str], lists: Mapping[str, Collection[str]]) -> str | None:
    """The first profile whose programs have none of the entries that stand for a file."""
    return next((name for name, listed in lists.items() if not any(entry in listed for entry in entries)), None)


def tier_of(tool: str, stated: Mapping[str, str]) -> str:
    if tool.startswith("credentials.") and tool.endswith(".read"):
        return "read_only"
    tier = "standard_change" if tool.startswith("models.") else _BUILT_IN_TIERS.get(tool) or stated.get(tool)
    return tier if tier in TIERS else TIERS[-1]


def verdict_on(tier: str, gate: Mapping[str, str]) -> str:
    verdict = gate.get(tier, "allow")
    return verdict if verdict in VERDICTS else "deny"
