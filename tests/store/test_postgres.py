"""What only a ledger across a network can meet. tests/store/test_contract.py has what it shares with SQLite."""

import contextlib
import os
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from chio_sandbox.errors import BusyError, InputError, LedgerLost, StateError
from chio_sandbox.kernel.interfaces import Reservation
from chio_sandbox.linux import own_python
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.logs import LogWriter
from chio_sandbox.store.postgres import database, schema
from chio_sandbox.store.postgres.address import Address
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from support.launching import wait_until
from support.postgres import PASSWORD, Cable, Server

ROOT, USD, CALLS = "fleet-a", "fleet-a#usd", "fleet-a#all"
ASKED = Reservation([CALLS], [USD], 30)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Opens the store of the machine with that name."""
    with contextlib.ExitStack() as stack:

        def opened(name, url):
            monkeypatch.setenv("CHIO_LEDGER", url)
            return stack.enter_context(Store(StateDir(str(tmp_path / name))))

        yield opened


@pytest.fixture
def cable(ledger_url):
    with Cable(ledger_url) as made:
        yield made


def grant(name, parent=None):
    chain = {"delegation_chain": [{"capability_id": parent}], "budget_share_bps": 1} if parent else {}
    return {"id": name, "expires_at": 100, **chain}


def balances(store):
    return store.ledger().used(CALLS), store.ledger().used(USD), sum(each.amount for each in store.fleet.charges(ROOT))


def test_each_grant_stays_where_it_was_issued(machine, ledger_url, postgres):
    before = machine("alpha", "")
    before.registry.register(grant("cap-1"))
    before.registry.register(grant("cap-3"))
    before.registry.revoke("cap-3", "ada", 7)
    before.ledger("run").reserve("cap-1", "1", lambda _: Reservation((), ["cap-1#usd"], 5))

    joined = machine("alpha", ledger_url)
    joined.registry.register(grant("fleet-2"))
    assert joined.registry.grant_ids() == ["cap-1", "fleet-2", "cap-3"]
    assert (joined.ledger().used("cap-1#usd"), joined.registry.revoked(["fleet-2", "cap-3"])) == (5, "cap-3")
    assert machine("beta", ledger_url).registry.grant_ids() == ["fleet-2"]
    for url in ("", postgres.new_database()):
        assert machine("alpha", url).registry.token("fleet-2") is None


def test_a_machines_own_grants_and_runs_need_no_server(machine, cable):
    store = machine("alpha", cable.url)
    store.runs.begin(RunStatus("run", "agent", "cap-1", 1), grant("cap-1"))
    store.ledger("run").reserve("cap-1", "1", lambda _: Reservation(["cap-1#all"]))
    store.registry.revoke("cap-1", "ada", 7)
    assert (store.registry.has_changed(), store.registry.revoked(["cap-1"])) == (True, "cap-1")
    assert store.runs.remove(["run"], 200, 200, True) == ["cap-1"]
    assert cable.sent == []


def test_another_machines_hold_and_share_last_as_long_as_its_lease(machine, ledger_url, postgres):
    alpha, beta = machine("alpha", ledger_url), machine("beta", ledger_url)
    alpha.ledger("run").reserve(ROOT, "1", lambda _: ASKED)
    alpha.registry.register_child(ROOT, lambda: grant("fleet-b", ROOT), "run")

    def seen():
        return beta.ledger().is_held(USD, ()), len(beta.ledger().sharers(ROOT, 0)), beta.ledger().used(USD)

    postgres.sql("UPDATE leases SET until = now() + interval '1 hour'", ledger_url)
    assert seen() == (True, 1, 30)
    postgres.sql("UPDATE leases SET until = now()", ledger_url)
    assert seen() == (False, 0, 30)
    alpha.ledger("run").settle(ROOT, "1", ASKED, 12)  # it was only cut off
    assert balances(beta) == (1, 12, 12)


def test_a_machine_renews_the_leases_of_its_live_runs_alone(machine, ledger_url, postgres):
    alpha, beta = machine("alpha", ledger_url), machine("beta", ledger_url)
    for store, run in ((alpha, "live"), (alpha, "dead"), (beta, "theirs")):
        store.ledger(run).reserve(ROOT, "1", lambda _: ASKED)
    postgres.sql("UPDATE leases SET until = '2000-01-01'", ledger_url)
    with contextlib.closing(LogWriter(alpha.directory.log("live"))), alpha.fleet.following(grant(ROOT), print):
        expected = {"live": True, "dead": None, "theirs": False}
        wait_until(lambda: dict(postgres.sql("SELECT run, until > '2001-01-01' FROM leases", ledger_url)) == expected)


@pytest.mark.parametrize("delivered", [True, False])
def test_a_commit_with_no_answer_counts_once_or_not_at_all(machine, cable, delivered):
    store = machine("alpha", cable.url)
    ledger = store.ledger("run")
    ledger.reserve(ROOT, "1", lambda _: ASKED)

    cable.break_at(b"INSERT INTO holds", delivered)
    with pytest.raises(BusyError):  # so the call is not admitted, and is tried again
        ledger.reserve(ROOT, "2", lambda _: ASKED)
    assert balances(store) == ((2, 60, 60) if delivered else (1, 30, 30))
    ledger.reserve(ROOT, "3", lambda _: ASKED)
    assert balances(store) == (2, 60, 60)

    cable.break_at(b"DELETE FROM holds", delivered)
    ledger.settle(ROOT, "3", ASKED, 12)
    ledger.settle(ROOT, "3", ASKED, 12)
    assert balances(store) == (2, 42, 42)

    cable.break_at(b"INSERT INTO grants", delivered)
    store.registry.register(grant(ROOT))
    cable.break_at(b"INSERT INTO grants", delivered)
    with contextlib.nullcontext() if delivered else pytest.raises(LedgerLost):
        store.registry.register_child(ROOT, lambda: grant("fleet-b", ROOT))
    assert store.registry.grant_ids() == [ROOT, "fleet-b"][: 1 + delivered]


@pytest.mark.thorough
def test_a_machine_that_goes_silent_with_the_lock_holds_up_no_other(machine, cable, ledger_url):
    alpha, beta = machine("alpha", cable.url), machine("beta", ledger_url)
    ours, theirs = alpha.ledger("ours"), beta.ledger("theirs")

    def fit(_):
        cable.cut()
        assert persistently(lambda: theirs.reserve(ROOT, "1", lambda _: ASKED))
        return ASKED

    with pytest.raises(LedgerLost):
        ours.reserve(ROOT, "1", fit)
    cable.mend()
    persistently(lambda: ours.reserve(ROOT, "2", lambda _: ASKED))
    assert balances(beta) == (2, 60, 60)


@pytest.mark.thorough
def test_a_lock_that_another_program_keeps_is_not_waited_on_for_ever(machine, ledger_url, monkeypatch):
    import psycopg

    monkeypatch.setattr(database, "_SECONDS_LOCKED", 0)
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 60)
    store = machine("alpha", ledger_url)
    store.registry.register(grant(ROOT))
    with psycopg.connect(ledger_url) as other:
        other.execute("LOCK chio.counts")
        with pytest.raises(StateError, match="stays locked"):
            persistently(lambda: store.ledger("run").reserve(ROOT, "1", lambda _: ASKED))


def persistently(attempt):
    def once():
        with contextlib.suppress(BusyError):
            return attempt()

    return wait_until(once)


@pytest.mark.thorough
def test_crashes_of_the_server_lose_no_admitted_call_and_add_none(machine):
    with Server(fsync="off", synchronous_commit="off") as server:
        store = machine("alpha", server.new_database())
        ledger, ids, admitted = store.ledger("run"), map(str, range(10**9)), []

        def crash():
            for _ in range(2):
                target = len(admitted) + 20
                wait_until(lambda: len(admitted) >= target)  # noqa: B023
                server.restart()

        (crashing := threading.Thread(target=crash)).start()
        while crashing.is_alive():
            hold = persistently(lambda: ledger.reserve(ROOT, name := next(ids), lambda _: ASKED) and name)
            persistently(lambda: ledger.settle(ROOT, hold, ASKED, 7) or True)  # noqa: B023
            admitted.append(hold)
        assert len(admitted) >= 40
        assert persistently(lambda: balances(store)) == (len(admitted), 7 * len(admitted), 7 * len(admitted))


def test_a_run_hears_of_a_revocation_behind_many_other_changes(machine, ledger_url):
    alpha, beta = machine("alpha", ledger_url), machine("beta", ledger_url)
    alpha.registry.register(grant(ROOT))
    with beta.fleet.following(grant(ROOT), print):
        assert beta.registry.revoked([ROOT]) is None
        for name in (ROOT, *(f"fleet-{number}" for number in range(40))):
            alpha.registry.revoke(name, "ada", 7)
        wait_until(lambda: beta.registry.has_changed() and beta.registry.revoked([ROOT]))


@pytest.mark.thorough
def test_a_runs_revocation_waits_for_the_ledger_to_return(machine, cable, ledger_url):
    alpha, beta = machine("alpha", cable.url), machine("beta", ledger_url)
    beta.registry.register(grant("fleet-b", ROOT))
    with alpha.fleet.following(grant(ROOT), print):
        alpha.limit_call_waits(0)
        cable.cut()
        alpha.registry.revoke("fleet-b", "ada", 7)
        assert beta.registry.revoked(["fleet-b"]) is None
        cable.mend()
        wait_until(lambda: (alpha.registry.has_changed(), beta.registry.revoked(["fleet-b"]))[1])


def test_a_run_does_not_go_on_with_a_ledger_that_was_replaced(machine, ledger_url, postgres):
    store = machine("alpha", ledger_url)
    with store.fleet.following(grant(ROOT), print):
        postgres.sql("UPDATE ledger SET id = 'another'", ledger_url)
        with pytest.raises(StateError, match="emptied or replaced"):
            persistently(lambda: store.ledger("run").reserve(ROOT, "1", lambda _: ASKED))
    assert postgres.sql("SELECT * FROM counts", ledger_url) == []


def test_a_newer_ledger_is_left_alone(machine, ledger_url, postgres):
    early = machine("alpha", ledger_url)
    early.registry.register(grant(ROOT))
    postgres.sql(f"UPDATE ledger SET version = {schema.VERSION + 1}", ledger_url)
    for store in (early, machine("beta", ledger_url)):
        with pytest.raises(StateError, match=r"made by a newer chio-sandbox .*; upgrade"):
            store.registry.revoke(ROOT, "ada", 7)
    assert postgres.sql("SELECT revoked_at FROM grants", ledger_url) == [(None,)]


def test_text_is_stored_as_text(machine, ledger_url):
    store, odd = machine("alpha", ledger_url), "fleet-'; ? %s \\ é"
    store.registry.register(grant(odd))
    assert store.registry.grant_ids() == [odd]
    for unfit in ("fleet-\0", "fleet-\udce9"):
        with pytest.raises(StateError, match="can't be used"):
            store.registry.token(unfit)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("mysql://me:canary@db.invalid/x", "not a PostgreSQL URL"),
        ("host=db.invalid password=canary", "not a PostgreSQL URL"),
        ("'postgresql://me:canary@db.invalid/x'", "not a PostgreSQL URL"),
        ("postgresql://me:a@canary@db.invalid/x", "percent-encode"),
        ("postgresql://me:a/canary@db.invalid/x", "percent-encode"),
        ("postgresql://me:canary/x", "not a PostgreSQL URL"),
        ("postgresql://me:canary@/x", "names no host"),
        ("postgresql://me:canary@db.invalid/x?sslrootcert=ca.pem", "relative path"),
        ("postgresql://me:canary@db.invalid/" + "x" * 5000, "not a PostgreSQL URL"),
    ],
    ids=range(9),
)
def test_a_bad_url_is_refused_without_quoting_it(url, said):
    with pytest.raises(InputError, match=said) as caught:
        Address(url)
    assert "canary" not in str(caught.value)


def test_a_url_is_named_without_its_secrets():
    urls = "postgres://me:p%40ss@[::1]:5,b.invalid/x\r\n", "postgresql:///x?host=/run/pg&password=secret"
    assert [(each.name, each.passwords, each.paths) for each in map(Address, urls)] == [
        ("[::1]:5,b.invalid/x", {"p@ss"}, []),
        ("/run/pg/x", {"secret"}, ["/run/pg"]),
    ]


@pytest.mark.thorough
def test_what_keeps_us_out_is_named(machine, ledger_url, postgres, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(database, "_SECONDS_FOR_A_CALL", 60)
    postgres.sql(f"ALTER DATABASE {(full := postgres.new_database()).rpartition('/')[2]} CONNECTION LIMIT 0")
    for url, said in {
        ledger_url.replace(PASSWORD, f"{PASSWORD}2"): "turned us away .password authentication failed",
        f"{ledger_url}x": "turned us away .database .* does not exist",
        f"{ledger_url}?{PASSWORD}=1": "an option that libpq doesn't know",
        ledger_url.replace(PASSWORD, f"{PASSWORD}%zz"): "a stray %",
        f"postgresql://chio:{PASSWORD}@/x?host={postgres.top}/data": "can't be reached",
        full: "no connection to spare; raise max_connections",
    }.items():
        with pytest.raises((InputError, StateError), match=said) as caught:
            machine("alpha", url).registry.grants()
        assert PASSWORD not in str(caught.value)


def test_a_missing_extra_is_named(machine, tmp_path, monkeypatch):
    (packages := tmp_path / "packages").mkdir()
    (packages / "msgspec").symlink_to(Path(msgspec.__file__).parent)
    monkeypatch.setattr(own_python, "_package_dirs", lambda: [str(packages)])
    with pytest.raises(InputError, match=r"install chio-sandbox\[postgres\]"):
        machine("alpha", "postgresql://db.invalid/x").registry.grants()


def test_libpq_reads_only_what_the_url_names_and_no_worker_wrote(machine, ledger_url, tmp_path, monkeypatch):
    (passwords := tmp_path / ".pgpass").write_text(f"*:*:*:*:{PASSWORD}\n")
    passwords.chmod(0o600)
    for name, value in {"HOME": tmp_path, "PGPASSFILE": passwords, "PGPASSWORD": PASSWORD}.items():
        monkeypatch.setenv(name, os.fspath(value))
    bare = ledger_url.replace(f":{PASSWORD}", "")
    with pytest.raises(StateError, match="no password supplied"):
        machine("alpha", bare).registry.grants()
    assert machine("alpha", f"{bare}?passfile={passwords}").registry.grants() == []

    (exposed := machine("beta", f"{bare}?passfile={passwords}")).host.note_places(str(tmp_path), [str(tmp_path)])
    with pytest.raises(InputError, match="where a worker can or could write"):
        exposed.registry.grants()


def test_a_store_without_a_ledger_loads_none_of_this(project):
    source = """if True:
        import os, sys
        from chio_sandbox.store.store import StateDir, Store
        import chio_sandbox.runs.running, chio_sandbox.supervisor.serving
        Store(StateDir(os.environ["CHIO_HOME"])).registry.grants()
        print([name for name in sys.modules if "postgres" in name or "psycopg" in name])
    """
    assert project.native(sys.executable, "-c", source).stdout == "[]\n"
