"""msgspec resolves a Struct's annotations only when it first decodes one, which may be deep in a run."""

import importlib
import typing

from msgspec import Struct

from support.project import REPOSITORY

OF_LIVE_OBJECTS = {"Hooks", "Parts", "SettingsSources"}  # these can't be encoded at all


def test_no_struct_names_a_type_that_is_imported_only_for_type_checking():
    checked = 0
    for file in (REPOSITORY / "chio_sandbox").rglob("*.py"):
        if "Struct" in (source := file.read_text()) and "TYPE_CHECKING" in source:
            module = importlib.import_module(".".join(file.relative_to(REPOSITORY).with_suffix("").parts))
            for name, each in vars(module).items():
                if isinstance(each, type) and issubclass(each, Struct) and name not in OF_LIVE_OBJECTS:
                    checked += bool(typing.get_type_hints(each))
    assert checked
