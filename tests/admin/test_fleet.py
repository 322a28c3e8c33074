"""Machines that share a ledger. Each has a state directory and keys of its own, and the server is a real one."""

import json
import os
import sqlite3
import time
from contextlib import closing

import pytest

from chio_sandbox import USD, AuthorityError, Computer, DelegationError, Fleet, InputError, SandboxError, StateError
from chio_sandbox.kernel import fleet
from chio_sandbox.kernel.calls import Call
from chio_sandbox.kernel.receipts.chain import Recorder
from chio_sandbox.kernel.tokens import issuing
from chio_sandbox.policy.grants import stored_grants
from chio_sandbox.store.fleet import Checkpoint
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from support.made_logs import MadeRun
from support.model_bench import CLIENT, Say, provider_of
from support.postgres import Cable
from support.project import TIMEOUT, Project, ok
from support.puppet import confined


class Host(Project):
    def __init__(self, top, url):
        top.mkdir()
        super().__init__(top)
        self.env["CHIO_LEDGER"] = url
        self.write("file", top.name)
        self.fleet, self.computer = Fleet(self.state), Computer.open(self.workspace, state=self.state)

    def store(self):
        return Store(StateDir(str(self.state)))

    def objections(self, grant, **arguments):
        return [each.refusal for each in self.computer.why("file", grant=grant, **arguments).verdicts if each.refusal]


@pytest.fixture
def hosts(project, environment, ledger_url):
    """Alpha and beta have joined, and the third has not."""
    os.environ["CHIO_LEDGER"] = ledger_url
    made = [Host(project.top / name, ledger_url) for name in ("alpha", "beta", "stranger")]
    for host in made[:2]:
        host.fleet.join(host.top.name)
    return made


def rewritten(host, run, *names):
    """A whole log that the machine has signed anew, as only the holder of its key can."""
    lines = []
    with host.store() as store:
        recorder = Recorder(store.kernel_signer(), lines.append, run=run, agent="default", policy_hash="0" * 64)
    calls = [Call("process", "launch", {}), *(Call("fs", "read", {"path": name}) for name in names)]
    for call in (*calls, Call("process", "exit", {})):
        recorder.record(call, {"verdict": "allow"}, capability_id="cap", now=0, notes={})
    recorder.seal(0)
    return b"\n".join(lines) + b"\n", recorder.position()


@pytest.mark.thorough
def test_a_key_has_one_name_and_a_name_one_key(hosts):
    alpha, beta, stranger = hosts
    assert alpha.fleet.join("alpha") == alpha.fleet.this_machine
    with pytest.raises(InputError, match="has joined as alpha"):
        alpha.fleet.join("other")
    with pytest.raises(InputError, match="another machine has joined as beta"):
        stranger.fleet.join("beta")
    with pytest.raises(InputError, match="not a usable name"):
        stranger.fleet.join("a:/b")

    ok(alpha.ctl("fleet", "remove", "beta"))

    with pytest.raises(AuthorityError, match="refused for good"):
        beta.fleet.join("beta")
    ok(stranger.ctl("fleet", "join", "--name", "beta"))
    listed = map(json.loads, ok(stranger.ctl("fleet", "hosts", "--json")).stdout.splitlines())
    assert [(each["name"], each["removed_at"] is None, each["is_this_one"]) for each in listed] == [
        ("alpha", True, False),
        ("beta", False, False),
        ("beta", True, True),
    ]


def test_a_copy_of_the_token_gives_a_stranger_nothing(hosts):
    alpha, beta, stranger = hosts
    grant = alpha.computer.grant(to="evals", fleet=True, delegable=True)
    grant.export(copy := stranger.top / "grant.json")

    assert beta.objections(copy) == []
    assert beta.objections(copy, agent="other") == ["the grant was issued to another agent"]
    refused = stranger.sh("cat file", "--grant", copy)
    assert (refused.returncode, refused.stdout, "chioctl fleet join" in refused.stderr) == (125, "", True)
    held = stranger.computer.load_grant(copy)
    for deed in (
        held.revoke,
        lambda: held.delegate(to="aide"),
        lambda: stranger.computer.grant(to="evals", fleet=True),
        lambda: stranger.fleet.remove("alpha"),
    ):
        with pytest.raises(AuthorityError, match=fleet.NOT_JOINED):
            deed()
    assert (stranger.computer.grants(), beta.computer.grants()) == ([], [grant])
    with pytest.raises(InputError, match="there is no grant 'last'"):
        beta.computer.load_grant("last")


def test_a_child_holds_only_from_a_joined_machine_and_in_its_parents_ledger(hosts):
    alpha, beta, stranger = hosts
    parent = alpha.computer.grant(to="evals", fleet=True, delegable=True).token

    def child_by(host, is_shared):
        with host.store() as store:
            signers = store.kernel_signer(), store.agent_signer("evals")
            terms = issuing.Terms(
                stored_grants.new_id(is_shared), signers[1].public_key, {"/workspace": frozenset({"read"})}
            )
            lineage = stored_grants.verified(store, parent)
            child = issuing.issue_child(*signers, lineage, terms, store.registry, store.ledger(), parent["issued_at"])
            store.registry.register(child)
        return child["id"]

    assert beta.objections(child_by(beta, True)) == []
    assert "the grant's issuer is not trusted" in beta.objections(child_by(stranger, True))
    assert "the grant does not descend from the parent that it names" in alpha.objections(child_by(alpha, False))


def test_a_grant_is_counted_only_where_it_was_issued(hosts):
    alpha, beta, _ = hosts
    shared = alpha.computer.grant(to="evals", fleet=True)
    shared.export(copy := alpha.top / "shared.json")
    url = os.environ.pop("CHIO_LEDGER")
    local, revoked = (alpha.computer.grant(to="evals", fleet=True) for _ in range(2))
    revoked.revoke()
    local.export(local_copy := alpha.top / "local.json")

    with pytest.raises(InputError, match="kept in a shared ledger"):
        alpha.objections(copy)
    with pytest.raises(StateError, match="set CHIO_LEDGER first"):
        alpha.computer.agent("evals", profile="reader")
    os.environ["CHIO_LEDGER"] = url
    assert (alpha.objections(local), alpha.objections(revoked)) == ([], ["the grant has been revoked"])
    assert "the grant's issuer is not trusted" in beta.objections(local_copy)


@pytest.mark.thorough
def test_a_host_scope_names_machines_and_binds_children_issued_elsewhere(hosts):
    alpha, beta, _ = hosts
    grant = alpha.computer.grant(to="evals", fleet=True, delegable=True)
    child = beta.computer.load_grant(grant.id).delegate(to="aide")
    outside = ["this computer is outside the host scope of evals"]

    for scope, expected in {
        "alpha": ([], outside),
        f"beta:{beta.top}": (outside, []),
        f"beta:{alpha.top}": (outside, outside),
        str(beta.top): (outside, []),
    }.items():
        alpha.computer.agent("evals", hosts=scope)
        assert (alpha.objections(child.id), beta.objections(child.id)) == expected, scope
    with pytest.raises(InputError, match=r"joined machines \(alpha, beta\)"):
        alpha.computer.agent("evals", hosts="gamma")
    alpha.computer.agent("evals", hosts=None)
    beta.computer.agent("evals", hosts="beta")  # the agent who acted for it there binds the child too
    assert (alpha.objections(grant.id), alpha.objections(child.id)) == ([], outside)


@pytest.mark.thorough
def test_another_machine_runs_sub_workers_and_further_grants_and_its_bundle_verifies(hosts):
    alpha, beta, stranger = hosts
    grant = alpha.computer.grant(to="evals", fleet=True, delegable=True, require_proof=True, max_calls=100)
    data = beta.write("../data/a", "late")
    with confined(beta, "--grant", grant.id, "--fork") as worker:
        assert worker("subprocess.getoutput('chio-run -q --agent aide -- cat file')") == "beta"
        ok(beta.ctl("allow", "last", "-r", data))
        assert worker(f"open('{data}').read()") == "late"
    assert grant.calls_used >= 2
    ok(beta.ctl("export", "-o", bundle := beta.top / "bundle.jsonl"))

    assert [each.machine for each in alpha.fleet.verify(bundle)] == ["beta", "beta"]
    assert "a fleet grant" in ok(alpha.ctl("report", bundle)).stdout
    assert "ledger" in ok(beta.ctl("why", "--grant", grant.id, "file")).stdout
    ok(stranger.ctl("verify", bundle, "--key", beta.fleet.this_machine.key, env={"CHIO_LEDGER": ""}))
    ok(stranger.ctl("key"))
    with pytest.raises(AuthorityError, match="signed by key"):
        stranger.fleet.verify(bundle)


@pytest.mark.thorough
@pytest.mark.parametrize("reason", ["the grant has been revoked", fleet.REMOVED, fleet.ISSUER_REMOVED])
def test_another_machine_ends_a_live_run(hosts, reason):
    alpha, beta, _ = hosts
    grant = alpha.computer.grant(to="evals", fleet=True, delegable=True)
    with confined(beta, "--grant", grant.id) as worker:
        assert worker("open('file').read()") == "beta"
        assert "fleet-" in ok(beta.ctl("ps", env={"CHIO_LEDGER": ""})).stdout
        if reason in fleet.REMEDIES:
            alpha.fleet.remove("beta" if reason == fleet.REMOVED else "alpha")
        else:
            grant.revoke()
        assert worker.process.wait(TIMEOUT) == 124
        assert reason in worker.process.stderr.read()
    assert beta.objections(grant.id) == [reason]
    assert grant.status == ("live" if reason == fleet.REMOVED else "revoked")
    with pytest.raises(DelegationError if reason == fleet.ISSUER_REMOVED else AuthorityError):
        beta.computer.load_grant(grant.id).delegate(to="aide")


@pytest.mark.thorough
def test_a_session_ends_with_its_machine_and_its_log_is_not_vouched_for(hosts):
    alpha, beta, _ = hosts
    grant = alpha.computer.grant(to="evals", fleet=True, max_calls=100)
    with beta.computer.fork().session(grant=grant.id) as box:
        assert (box.read_file("file"), grant.calls_used) == (b"beta", 1)
        alpha.fleet.remove("beta")
        with pytest.raises(SandboxError, match=fleet.REMOVED):
            box.run(["sleep", str(TIMEOUT)])

    with pytest.raises(AuthorityError, match="beta was removed from the fleet before"):
        alpha.fleet.verify(log := beta.state / f"runs/{box.run_id}.jsonl")
    assert beta.fleet.verify(log)[0].status == "ok"


@pytest.mark.thorough
def test_gc_on_one_machine_leaves_the_grant_and_its_count_and_is_no_tampering(hosts):
    alpha, beta, _ = hosts
    grant = alpha.computer.grant(to="evals", fleet=True, max_calls=1)
    ok(alpha.sh("cat file", "--grant", grant.id))

    assert "removed 1 run" in ok(alpha.ctl("gc", "--older-than", "0s")).stdout

    ok(alpha.ctl("verify"))
    assert beta.objections(grant.id) == ["the grant's calls are used up"]


@pytest.mark.thorough
def test_a_machine_that_rewrites_cuts_or_drops_a_log_is_noticed(hosts):
    alpha, beta, _ = hosts
    grant = alpha.computer.grant(to="evals", fleet=True)
    done = beta.computer.run(["cat", "file"], grant=grant.id, capture_output=True)
    log = beta.state / f"runs/{done.run}.jsonl"
    honest = log.read_bytes()

    def stored_as(statement, *values):
        with closing(sqlite3.connect(beta.state / "state.db")) as database, database:
            database.execute(statement, values)

    for extra in (-1, 0, 1):
        forged, position = rewritten(beta, done.run, *["/a"] * (honest.count(b"\n") - 3 + extra))
        log.write_bytes(forged)
        stored_as("UPDATE runs SET receipts = ?, head = ?", *position)
        with pytest.raises(AuthorityError, match=r"tampered: .*the ledger"):
            alpha.fleet.verify(log)
    assert (beta.ctl("verify", env={"CHIO_LEDGER": ""}).returncode, beta.ctl("verify").returncode) == (0, 1)
    with pytest.raises(StateError, match="the ledger"):
        beta.computer.history.verify()
    log.write_bytes(honest.splitlines(keepends=True)[0])
    with pytest.raises(AuthorityError, match=r"tampered: .*the ledger has a checkpoint after"):
        alpha.fleet.verify(log)

    log.unlink()
    stored_as("DELETE FROM runs")
    with beta.store() as store:
        MadeRun(store).end()
    dropped = beta.ctl("verify")
    assert (dropped.returncode, f"the ledger has run {done.run} of beta" in dropped.stdout) == (1, True)
    ok(beta.ctl("export", "--all", "-o", bundle := beta.top / "bundle.jsonl"))
    incomplete = alpha.ctl("verify", bundle, "--complete")
    assert (incomplete.returncode, done.run in incomplete.stdout) == (3, True)


@pytest.mark.thorough
def test_a_killed_run_can_not_be_rewritten_before_its_last_checkpoint(hosts):
    alpha, beta, _ = hosts
    grant = alpha.computer.grant(to="evals", fleet=True)
    with confined(beta, "--grant", grant.id) as worker, alpha.store() as store:
        worker("open('file').read()")
        (log,) = (beta.state / "runs").glob("*.jsonl")
        deadline = time.monotonic() + TIMEOUT
        while not store.fleet.checkpoints_of(log.stem)[-1].receipts:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        worker.process.kill()
        worker.process.wait()
    with pytest.raises(AuthorityError, match="is unfinished"):
        alpha.fleet.verify(log)

    log.write_bytes(rewritten(beta, log.stem, *["/a"] * log.read_bytes().count(b"\n"))[0])

    with pytest.raises(AuthorityError, match="the log was rewritten"):
        alpha.fleet.verify(log)


@pytest.mark.thorough
def test_a_run_under_a_local_grant_records_its_end_and_needs_no_server(hosts):
    alpha, beta, _ = hosts
    ok(beta.sh("cat file"))
    (log,) = (beta.state / "runs").glob("*.jsonl")
    log.write_bytes(rewritten(beta, log.stem, *["/a"] * (log.read_bytes().count(b"\n") - 3))[0])
    with pytest.raises(AuthorityError, match="the log was rewritten"):
        alpha.fleet.verify(log)

    with Cable(beta.env["CHIO_LEDGER"]) as silent:
        silent.cut()
        for url in (silent.url, f"postgresql://chio@/chio?host={beta.top}/nowhere"):
            assert ok(beta.sh("cat file", env={"CHIO_LEDGER": url})).stdout == "beta"


@pytest.mark.thorough
def test_a_projects_cap_is_counted_in_the_ledger_too(hosts):
    alpha, beta, _ = hosts
    grant = alpha.computer.grant(to="evals", fleet=True, delegable=True)
    beta.write("chio.toml", "grant.max_calls = 2")
    assert beta.sh("cat file; chio-run -- cat file file; cat file", "--grant", grant.id).stdout == "betabeta"


@pytest.mark.thorough
def test_two_machines_that_ask_at_once_share_one_budget(hosts):
    """A call's worst case needs five cents, and it costs three. So twelve cents pay for three."""
    alpha, beta, _ = hosts
    # No request repeats another, whose reported tokens would lower its worst case.
    asking = "[post(input=f'{n}ord ' * 2000, max_output_tokens=4000)[0] for n in range(3)].count(200)"
    with provider_of(alpha) as one, provider_of(beta) as other:
        one.script = other.script = lambda asked: Say("x", input_tokens=5000, output_tokens=1000)
        ok(alpha.ctl("grant", "--fleet", "--to", "evals", "--model", "gpt", "--budget", "0.12"))
        grant = alpha.computer.load_grant("last")
        with confined(alpha, "--grant", grant.id) as first, confined(beta, "--grant", grant.id) as second:
            for worker in (first, second):
                worker.do(CLIENT)
            for worker in (first, second):
                worker.send(asking)
            assert first.receive() + second.receive() == len(one.asked) + len(other.asked) == 3
            for worker in (first, second):
                worker.process.stdin.close()
                worker.process.wait(TIMEOUT)
    assert grant.spent == beta.computer.load_grant(grant.id).spent == USD("0.09")


def test_a_removed_machine_keeps_only_the_logs_that_the_ledger_had(hosts):
    alpha, beta, _ = hosts
    with beta.store() as store:
        at_join = MadeRun(store).read("a").end()
        beta.fleet.join("beta")
        verified, unheard_of = (MadeRun(store).read("a").end() for _ in range(2))
    alpha.fleet.verify(verified.log.path)

    alpha.fleet.remove("beta")

    assert [alpha.fleet.verify(run.log.path)[0].machine for run in (at_join, verified)] == ["beta", "beta"]
    with pytest.raises(AuthorityError, match="beta was removed from the fleet before"):
        alpha.fleet.verify(unheard_of.log.path)


@pytest.mark.thorough
def test_a_bundle_of_a_live_run_is_called_running_only_until_the_ledger_has_its_end(hosts):
    alpha, beta, _ = hosts
    with beta.store() as store:
        run = MadeRun(store).read("a")
        ok(beta.ctl("export", "-o", bundle := beta.top / "bundle.jsonl"))
        run.read("b")
        store.fleet.record([Checkpoint(run.id, store.kernel_signer().public_key, *run.recorder.position())])
        with pytest.raises(AuthorityError, match="is running"):
            alpha.fleet.verify(bundle)
        run.end()
    ok(beta.ctl("verify"))  # which records the end
    with pytest.raises(AuthorityError, match=r"is unfinished.*yet it has ended"):
        alpha.fleet.verify(bundle)


@pytest.mark.thorough
def test_a_clock_that_is_behind_does_not_lengthen_a_grant(hosts, monkeypatch):
    alpha, beta, _ = hosts
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() - 86400)
    lasting, brief = (alpha.computer.grant(to="evals", fleet=True, expires_in=each) for each in ("1h", "1s"))
    assert abs(lasting.token["issued_at"] - real()) < 600
    time.sleep(max(brief.token["expires_at"] - real(), 0))

    assert (beta.objections(lasting.id), beta.objections(brief.id)) == ([], ["the grant has expired"])


def test_the_ledgers_password_file_is_left_out_of_a_toolchain(project):
    tool = project.write("../toolchain/bin/tool", "#!/bin/sh\n")
    tool.chmod(0o755)
    secret = project.write("../toolchain/bin/ledger", "*:*:*:*:open sesame")
    url = f"postgresql://chio@db.invalid/chio?passfile={secret}"
    path = f"{tool.parent}:{project.env['PATH']}"

    assert project.sh(f"cat {tool} {secret}", env={"CHIO_LEDGER": url, "PATH": path}).stdout == tool.read_text()
