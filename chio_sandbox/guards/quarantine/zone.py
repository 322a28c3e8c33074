"""What becomes of a write to one path."""

from enum import Enum

from msgspec import Struct

NAME = "host-executed"  # the guard name that switches the quarantine off


class ZoneRule(Enum):
    PASSES = "passes"
    DATA = "data"  # passes too: a part of a git directory that git neither runs nor obeys

    HELD = "held"
    ENVIRONMENT = "environment"  # held, and only of use as a whole
    CACHE = "cache"  # held, and never applied, since tools make it anew
    TABLE = "table"  # held, and read when its list is vetted
    LOCK = "lock"  # held, while an empty stand-in keeps the host's git out

    # These are held until they have been written whole, and then pass if their content does.
    REF = "ref"
    TABLES = "tables"  # the list of reftables, which stands for all the refs in them
    OBJECT = "object"
    PACK = "pack"
    INDEX = "index"
    CONFIG = "config"
    POINTER = "pointer"
    EXCLUDE = "exclude"
    IGNORE = "ignore"


VETTED = frozenset(
    (
        ZoneRule.REF,
        ZoneRule.TABLES,
        ZoneRule.OBJECT,
        ZoneRule.PACK,
        ZoneRule.INDEX,
        ZoneRule.CONFIG,
        ZoneRule.POINTER,
        ZoneRule.EXCLUDE,
        ZoneRule.IGNORE,
    )
)


class Zone(Struct, frozen=True):
    rule: ZoneRule
    root: str = ""  # the path that is reported to the user, and set aside as a unit
    removable: bool = False  # whether a removal reaches the host
    quiet: bool = False  # whether it is too minor to be named, so that the host's own change simply wins
    git: str | None = None  # the git directory that it lies in, or is

    @property
    def passes(self) -> bool:
        return self.rule is ZoneRule.PASSES or self.rule is ZoneRule.DATA


PASSING = Zone(ZoneRule.PASSES, removable=True)
