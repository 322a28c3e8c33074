import re

import pytest

from chio_sandbox.kernel.expressions import compile_late


def test_it_matches_as_a_compiled_one_does():
    late = compile_late("a(b+)", re.IGNORECASE)
    assert [late.search("xABb")[1], late.search("xABb", 2), late.sub(r"\1", "ab ab")] == ["Bb", None, "b b"]
    assert compile_late(rb"\d").fullmatch(b"7")


def test_nothing_is_compiled_before_its_use():
    late = compile_late("(")
    with pytest.raises(re.error):
        late.search("")
