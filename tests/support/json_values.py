"""Hypothesis strategies for JSON, and for changes to it."""

import copy

from hypothesis import strategies as st

INTEGERS = st.integers(-(2**63), 2**64 - 1)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)


def values(names=None, numbers=INTEGERS | FLOATS):
    names = st.text(max_size=5) if names is None else names
    return st.recursive(
        st.none() | st.booleans() | numbers | st.text(max_size=12),
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(names, inner, max_size=4),
        max_leaves=8,
    )


_VALUES = values()


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def changed(draw, original):
    """A copy with one member or item, at any depth, replaced, removed or added."""
    result = copy.deepcopy(original)
    places = list(_places(result))
    holder, key = places[draw(st.integers(0, len(places) - 1))]
    change = draw(st.sampled_from(["replace", "remove", "add"]))
    if change == "remove":
        del holder[key]
    elif change == "replace":
        holder[key] = draw(_VALUES)
    elif isinstance(holder, dict):
        holder[draw(st.text(max_size=5))] = draw(_VALUES)
    else:
        holder.append(draw(_VALUES))
    return result
