import pytest

from chio_sandbox import ids
from chio_sandbox.errors import InputError

RUNS = ["20260101-120000-0a1b2c3d", "20260102-130000-9f8e0a1b"]
GRANTS = ["cap-01a8aaaa-7000-31f2", "cap-01b9bbbb-7000-01a8"]
FORKS = ["abc1234", "def5abc"]


@pytest.mark.parametrize(
    ("known", "asked", "index"),
    [
        (RUNS, "last", 1),
        (RUNS, "20260101", 0),
        (RUNS, "9f8e", 1),
        (RUNS, " 2C3D\n", 0),
        (GRANTS, "01b9", 1),
        (GRANTS, ids.shortened(GRANTS[0]), 0),
        (GRANTS, "cap-01...31f2", 0),
        (FORKS, "abc", 0),
    ],
)
def test_a_part_names_one_id(known, asked, index):
    assert ids.select(known, asked, "run") == known[index]


@pytest.mark.parametrize(("known", "asked"), [(RUNS, "2026"), (RUNS, "0a1b"), (GRANTS, "01a8")])
def test_a_part_that_fits_two_ids_is_refused(known, asked):
    with pytest.raises(InputError, match="2 runs match"):
        ids.select(known, asked, "run")


@pytest.mark.parametrize("asked", ["", " ", "…", "...", "1234"])
def test_what_fits_no_id_does_not_name_the_only_one(asked):
    with pytest.raises(InputError, match=r"there is no fork .*'chioctl forks' lists them"):
        ids.select(FORKS[:1], asked, "fork")


def test_last_is_not_suggested_where_there_is_nothing():
    with pytest.raises(InputError, match="there is no grant 'last'; 'chioctl grants' lists them"):
        ids.select([], "last", "grant")
