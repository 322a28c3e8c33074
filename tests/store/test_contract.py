"""What every store back end must do. A new one adds a line to BACK_ENDS."""

import contextlib
from functools import partial

import pytest

from chio_sandbox.errors import StateError
from chio_sandbox.kernel.accounts import Account
from chio_sandbox.kernel.interfaces import Answer, Reservation
from chio_sandbox.store.interfaces import Removal, RunRecord, RunStatus
from chio_sandbox.store.logs import LogWriter
from support.racing import race

# Source that each process runs before it opens the store.
BACK_ENDS = {
    "sqlite": "",
    "no WAL": "from chio_sandbox.store.sqlite import sharing; patch(sharing, 'may_be_shared', lambda _: True)",
    # Every grant counts as shared, so that the tests needn't name theirs for it.
    "postgres": "from chio_sandbox.kernel import fleet; patch(fleet, 'SHARED_PREFIX', '')",
}
OPENING = """
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
connect = lambda: Store(StateDir(path))
"""


@pytest.fixture(params=BACK_ENDS)
def opening(request, tmp_path, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("CHIO_LEDGER", request.getfixturevalue("ledger_url"))
    return f"path = {str(tmp_path / 'state')!r}\n{BACK_ENDS[request.param]}{OPENING}"


@pytest.fixture
def connect(opening, monkeypatch):
    exec(opening, names := {"patch": monkeypatch.setattr})
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(names["connect"]())


@pytest.fixture
def store(connect):
    return connect()


@pytest.fixture
def other(store, connect):
    """The same state, as another process has it."""
    return connect()


@pytest.fixture
def unshared(store, monkeypatch):
    """For what concerns only a machine's own grants: a run issues no shared one, and `gc` removes none."""
    monkeypatch.setattr("chio_sandbox.kernel.fleet.SHARED_PREFIX", "fleet-")


def live(store, run):
    return contextlib.closing(LogWriter(store.directory.log(run)))


def grant(name, parent=None, share=None, expires_at=100):
    chain = {"delegation_chain": [{"capability_id": parent}], "budget_share_bps": share} if parent else {}
    return {"id": name, "expires_at": expires_at, **chain}


def hold(ledger, hold_id, amount, *budgets):
    return ledger.reserve("root", hold_id, lambda _: Reservation((), budgets, amount))


def test_a_reservation_moves_all_its_counters(store, other):
    asked = Reservation(["a#all", "b#all"], ["a#usd", "b#usd"], 30)
    assert store.ledger("run").reserve("a", "1", lambda _: asked) == asked
    assert list(map(other.ledger().used, ["a#all", "b#all", "a#usd", "b#usd", "c#usd"])) == [1, 1, 30, 30, 0]


def test_a_call_that_does_not_fit_reserves_nothing(store):
    ledger = store.ledger("run")
    hold(ledger, "1", 30, "a#usd")
    assert ledger.reserve("a", "2", lambda now: None if now.used("a#usd") else Reservation(["a#all"])) is None
    assert (ledger.used("a#usd"), ledger.used("a#all")) == (30, 0)


def test_a_reservation_that_fails_halfway_moves_no_counter(store):
    ledger = store.ledger("run")
    hold(ledger, "1", 30, "b#usd")
    with pytest.raises(StateError):
        hold(ledger, "1", 5, "a#usd", "b#usd")  # that hold's id is taken
    assert (ledger.used("a#usd"), ledger.used("b#usd")) == (0, 30)


@pytest.mark.parametrize("cost", [0, 12, 45])
def test_settling_replaces_the_hold_by_the_cost(store, cost):
    ledger = store.ledger("run")
    ledger.settle("root", "1", hold(ledger, "1", 30, "a#usd"), cost)
    assert (ledger.used("a#usd"), ledger.is_held("a#usd", ())) == (cost, False)


def test_a_dead_runs_hold_is_closed_but_stays_charged(store, other):
    with live(store, "run"):
        hold(store.ledger("run"), "1", 30, "a#usd")
        assert other.ledger().is_held("a#usd", ())
    assert (other.ledger().is_held("a#usd", ()), other.ledger().used("a#usd")) == (False, 30)


def test_is_held_ignores_holds_on_the_excluded_counters(store):
    ledger = store.ledger("run")
    hold(ledger, "1", 30, "a#usd", "child#usd")
    assert (ledger.is_held("a#usd", ["other#usd"]), ledger.is_held("a#usd", ["child#usd"])) == (True, False)


def test_a_share_lapses_with_its_grant_or_its_run(store, other):
    with live(store, "run"):
        for name, share, end in (("kept", 1, 100), ("revoked", 1, 100), ("expired", 1, 50), ("none", 0, 100)):
            store.registry.register_child("root", partial(grant, name, "root", share, end))
        store.registry.register_child("root", lambda: grant("of the run", "root", 1), "run")
        store.registry.revoke("revoked", "ada", 7)
        assert {each["id"] for each in other.ledger().sharers("root", 50)} == {"kept", "of the run"}
    assert [each["id"] for each in other.ledger().sharers("root", 50)] == ["kept"]


def test_a_nonce_serves_once(store, other):
    assert [each.ledger().use_nonce("n", 100, 50) for each in (store, other, store)] == [True, False, False]


def test_racing_processes_never_take_more_than_there_is(opening, store):
    """Each round has 7 calls, and 10 units that holds and shares compete for."""
    setup = f"""patch = setattr\n{opening}
import os, time
from chio_sandbox.kernel.interfaces import Reservation
store = connect()
ledger = store.ledger(run := str(os.getpid()))
def free(balances, root):
    left = 10 - balances.used(root + "#usd") - len(balances.sharers(root, 0))
    time.sleep(0.001)  # which gives the others their chance
    return left
def call(root, n):
    fit = lambda now: Reservation([root + "#all"]) if now.used(root + "#all") < 7 else None
    return bool(ledger.reserve(root, f"call-{{n}}", fit))
def spend(root, n):
    fit = lambda now: Reservation((), [root + "#usd"], 1) if free(now, root) > 0 else None
    return bool(ledger.reserve(root, str(n), fit))
def share(root, n):
    def issue():
        if free(ledger, root) <= 0:
            raise LookupError
        chain = [{{"capability_id": root}}]
        return {{"id": f"{{run}}-{{n}}", "expires_at": 9, "budget_share_bps": 1, "delegation_chain": chain}}
    try:
        return bool(store.registry.register_child(root, issue))
    except LookupError:
        return False
"""
    work = """
        rounds = [(f"root-{n // 3}", n) for n in range(12)]
        print(sum(call(*each) for each in rounds), sum(spend(*each) + share(*each) for each in rounds))
    """
    calls, units = zip(*(map(int, said.split()) for said in race(setup, work, racers=4)), strict=True)
    assert (sum(calls), sum(units)) == (4 * 7, 4 * 10)


def test_the_first_revocation_stands(store, other):
    store.registry.register(grant("a"))
    store.registry.revoke("a", "ada", 7)
    other.registry.revoke("a", "bob", 8)
    record = other.registry.grant("a")
    assert (record.revoked_at, record.revoked_by, other.registry.revoked(["b", "a"])) == (7, "ada", "a")


@pytest.mark.parametrize(
    "narrow",
    [
        lambda registry: registry.revoke("a", "ada", 7),
        lambda registry: registry.change_account("key", "ada", {"profile": "reader"}),
        lambda registry: registry.withdraw_consent("c", 7),
    ],
    ids=["revocation", "account", "consent"],
)
def test_others_learn_of_a_change_once(store, other, narrow):
    other.registry.has_changed()
    narrow(store.registry)
    assert [other.registry.has_changed(), other.registry.has_changed()] == [True, False]


def test_grants_are_listed_oldest_first(store, other):
    tokens = [grant("b"), grant("b2", "b", 0), grant("a"), grant("b1", "b", 0)]
    for token in tokens:
        store.registry.register(token)
    assert [each.token for each in other.registry.grants()] == tokens
    assert other.registry.grant_ids() == ["b", "b2", "a", "b1"]
    assert [each.token["id"] for each in other.registry.children("b")] == ["b2", "b1"]


def test_a_hypothetical_grant_is_not_stored(store, other):
    store.registry.suppose(grant("a"))
    assert (store.registry.token("a"), other.registry.token("a")) == (grant("a"), None)


def test_a_change_to_an_account_keeps_the_rest(store, other):
    store.registry.change_account("key", "ada", {"role": "operator", "hosts": ("/caf\udce9",)})
    store.registry.change_account("key", "ada", {"profile": "reader"}, ["/b"])
    assert other.registry.account("key") == Account("ada", "operator", ("/caf\udce9", "/b"), "reader")


def test_a_withdrawn_consent_cannot_be_added_again(store, other):
    store.registry.add_consent(consent := {"body": {"id": "c", "agent": "key"}})
    assert other.registry.consents_to("key") == [consent]
    store.registry.withdraw_consent("c", 7)
    store.registry.add_consent(consent)
    assert (other.registry.consents_to("key"), other.registry.consents()) == ([], [(consent, 7)])


def test_only_the_first_timely_answer_counts(store, other):
    question = store.approvals("run").ask("write /a", "tier", "", 100)
    answers = [(True, "late", 100), (False, "ada", 99), (True, "bob", 99)]
    assert [other.approvals().answer(question, *answer) for answer in answers] == [False, True, False]
    assert store.approvals("run").answer_to(question) == Answer(False, "ada")


def test_a_question_waits_only_while_it_is_open_and_its_run_lives(store, other):
    with live(store, "run"):
        queue = store.approvals("run")
        waits, closed, _ = (queue.ask("write /a", "tier", "", deadline) for deadline in (100, 100, 50))
        queue.close(closed)
        assert [each.id for each in other.approvals().waiting(50)] == [waits]
    assert other.approvals().waiting(50) == []


def test_runs_come_oldest_first_with_their_seals(store, other):
    for run in ("b", "a"):
        store.runs.begin(RunStatus(run, "coder", f"cap-{run}", 1, issued=True))
    store.runs.finish("b", 7, "head")
    assert other.runs.records() == [RunRecord("b", "coder", 7, "head"), RunRecord("a", "coder", None, None)]
    assert ([run.id for run in other.runs.unsealed()], other.runs.finished_own_grants()) == (["a"], {"cap-b"})


def test_a_run_is_found_by_its_computer_its_grant_and_its_ancestors(store, other):
    top = RunStatus("top", "coder", "cap-1", 1, "/caf\udce9")
    child, grandchild = (
        RunStatus(run, "aide", "cap-2", 2, parent=parent) for run, parent in (("a", "top"), ("b", "a"))
    )
    for run in (top, child, grandchild):
        store.runs.begin(run)
    assert other.runs.on_computer("/caf\udce9") == other.runs.under_grant("cap-1") == [top]
    assert other.runs.descendants_of("top") == [child, grandchild]


def test_a_run_that_cannot_begin_leaves_no_grant(store, unshared):
    store.runs.begin(run := RunStatus("run", "coder", "a", 1), grant("a"))
    with pytest.raises(StateError):
        store.runs.begin(run, grant("b"))
    assert store.registry.grant_ids() == ["a"]


def test_a_tree_of_grants_goes_whole_once_it_has_expired_and_no_run_names_it(store, unshared):
    for name, parent, end in (("a", None, 100), ("a1", "a", 50), ("ab", None, 900), ("ab1", "ab", 50)):
        store.registry.register(grant(name, parent, 0, end))
        hold(store.ledger(), name, 5, f"{name}#usd")
    store.runs.begin(RunStatus("run", "agent", "a1", 0))

    assert store.runs.dead_grants([], now=200, before=200) == []
    assert store.runs.dead_grants(["run"], now=99, before=99) == []
    assert store.runs.remove(["run"], now=200, before=200, was_asked=True) == ["a1", "a"]
    assert [store.ledger().used(f"{name}#usd") for name in ("a", "a1", "ab", "ab1")] == [0, 0, 5, 5]
    assert (store.runs.records(), store.runs.removals()) == ([], [Removal("run", None, 200, True)])
