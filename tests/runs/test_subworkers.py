"""chio-run inside a sandbox."""

import json
from subprocess import PIPE

import pytest

from chio_sandbox import Computer
from chio_sandbox.errors import DelegationError
from chio_sandbox.planning.planner import make_plan
from chio_sandbox.policy.subworkers import Narrowing, narrowed_plan
from chio_sandbox.store.state_dir import StateDir
from support.launching import wait_until
from support.project import BIN, ok
from support.settings import resolved


@pytest.mark.thorough
def test_a_coordinator_hands_out_parts_of_its_grant(each_user):
    project = each_user
    for name in ("review", "audit"):
        project.write(f"src/{name}/file", f"{name}\n")
    script = f"""
        chio-run --allow /workspace/src/review:read --max-calls 2 -- cat src/*/file src/review/file src/review/file
        echo status $?
        cd src; echo piped | {BIN}/chio-run --agent second --env A --env B=2 -- \\
            sh -c 'cat; echo $A$B$C ${{PWD##*/}}; exit 7'
        echo status $?
    """
    result = ok(project.sh(script, "--delegable", "--agent", "lead", "--env", "A=1", "--env", "C=3"))
    assert result.stdout == "review\nreview\nstatus 1\npiped\n12 src\nstatus 7\n"
    assert "sub-worker lead: 2 calls allowed, 2 refused" in result.stderr and "sub-worker lead+second:" in result.stderr
    launch = project.receipts()[0]["action"]["parameters"]
    (link,) = launch["grant"]["delegation_chain"]
    handed = project.receipts("--run", launch["parent_run"])[-2]
    assert (link["capability_id"], handed["action"]["parameters"]["child"]) == (
        handed["capability_id"],
        launch["grant"]["id"],
    )
    ok(project.ctl("verify"))


def test_asking_for_more_is_refused_with_a_receipt(project):
    project.write("src/file")
    attempts = {
        "--allow /workspace:read": "read on /workspace is outside",
        "--allow /workspace/src:write": "write on /workspace/src is outside",
        "--net example.org": "connect on /net/example.org is outside",
        "--max-calls 100": "more than the parent grant's 50",
        "--budget 1": "more than the parent grant's USD 0.00",
        "--no-guard secrets": "not an option inside a sandbox",
        "-r /etc": "not an option inside a sandbox",
        "--grant last": "not an option inside a sandbox",
    }
    script = "\n".join(f"chio-run --agent new {flags} -- echo ran; echo $?" for flags in attempts)
    result = project.sh(script, "--allow", "/workspace/src:read,delegate", "--max-calls", "50", "--fail-on-deny")
    assert (result.returncode, result.stdout) == (1, "125\n" * len(attempts))
    for (_, _, reason), cause in zip(project.denials(), attempts.values(), strict=True):
        assert cause in reason
    assert [path.name for path in (project.state / "keys/agents").iterdir()] == ["default.json"]
    assert len(list((project.state / "runs").glob("*.jsonl"))) == 1


def test_without_delegate_the_control_socket_starts_nothing(project):
    script = "chio-run -- echo ran; echo $?; for c in approve revoke grant key; do chioctl $c last; echo $?; done"
    assert project.sh(script).stdout == "125\n" + "2\n" * 4
    assert "does not allow delegation" in project.denials()[0][2]


def test_a_sub_worker_is_bound_by_all_that_binds_its_coordinator(project):
    project.write(".env", "secret")
    project.write("../tool/program", "#!/bin/sh\necho ran", 0o755)
    rule = '[[rules]]\nname = "kept"\ndeny = ["write"]\npaths = ["/workspace/kept"]\n'
    config = project.write("../settings.toml", rule + '[profiles.p]\ntools = ["fs.*"]')
    script = f"""
        cd /tmp; chio-run --agent other -- \\
            sh -c 'cd /workspace; cat .env; echo > kept; echo made > new; chioctl whoami --json'
        chio-run -- {project.top}/tool/program; chio-run -- chio-run -- echo deeper; cat /workspace/new
    """
    result = project.sh(script, "--delegable", "--config", config, "--profile", "p", "--fork")
    bound, made = result.stdout.splitlines()
    assert (json.loads(bound)["profiles"], made) == ({"p": ["fs.*"]}, "made")
    assert not {"new", "kept"} & {path.name for path in project.workspace.iterdir()}
    assert "chio-run: refused read" not in result.stderr  # which would tell the coordinator that a hidden name exists


@pytest.mark.thorough
def test_a_sub_worker_ends_with_its_client_its_coordinator_and_their_supervisor(computer):
    grant = computer.grant(to="lead", delegable=True)
    starting = "chio-run --share 10000 -- sh -c 'echo up; sleep 100' &"
    script = f"{starting} read go; kill -9 $!; read go; {starting} read go"
    options = {"shell": True, "grant": grant, "stdin": PIPE, "stdout": PIPE, "bufsize": 0}
    with computer.start(script, **options) as lead:
        assert lead.stdout.readline() == b"up\n"
        assert [run.parent_run for run in computer.ps()] == [None, lead.run]
        lead.stdin.write(b"\n")
        wait_until(lambda: len(computer.grants()) == len(computer.ps()) == 1)
        lead.stdin.write(b"\n")
        assert lead.stdout.readline() == b"up\n"  # so the first one's share came back
        lead.communicate(b"\n")
    assert computer.ps() == []
    computer.history.verify()
    with computer.start(f"{starting} wait", **options) as lead:
        lead.stdout.readline()
        lead.kill()
    wait_until(lambda: not computer.ps())
    assert grant.delegate(to="next", share_bps=10_000).share_bps == 10_000


def test_the_number_of_sub_workers_is_bounded(project, environment):
    computer = Computer.open(project.workspace, config={"limits": {"subworkers": 1}})
    script = "chio-run -- sh -c 'echo; sleep 100' | (read up; chio-run -- true; echo $?; kill 0)"
    result = computer.run(script, shell=True, delegable=True, capture_output=True, text=True)
    assert result.stdout == "125\n" and "1 sub-workers at once" in result.denied[0].reason


def test_junk_on_the_control_socket_only_gets_an_error(project):
    source = r"""
        import json, os, socket, subprocess
        run = {"ask": "run", "words": ["true"], "cwd": "/", "environment": {}}
        requests = [b"", b"\xff", b"[" * 100000, b"x" * (2 << 20), {"ask": "approve"}, {**run, "cwd": "\0"}]
        requests += [{**run, "cwd": "\ud800"}, {**run, "words": ["-r", "/", "true"]}]
        for request in requests:
            with socket.socket(socket.AF_UNIX) as control, open("own", "w") as own:
                control.connect("/run/chio/socket")
                try:
                    socket.send_fds(control, [b" "], [own.fileno()])
                    control.sendall((request if isinstance(request, bytes) else json.dumps(request).encode()) + b"\n")
                except ConnectionError:
                    pass
                print("error" in json.loads(control.makefile().readline()))
        print(subprocess.call(["chio-run", "--", "true"]))
    """
    result = ok(project.python(source, "--delegable"))
    assert result.stdout.split() == ["True"] * 8 + ["0"] and "Traceback" not in result.stderr


@pytest.mark.thorough
def test_sub_workers_share_their_coordinators_bound_on_the_log(project):
    config = project.write("../limits.toml", '[limits]\nlog = "1M"\nsubworkers = 2')
    reading = "chio-run -- sh -c 'while : < chio.toml; do :; done'"
    project.write("chio.toml")
    result = project.sh(f"for n in 1 2 3 4; do {reading}; done", "--delegable", "--config", config)
    assert "receipt log reached" in result.stderr
    assert 1 << 19 < sum(log.stat().st_size for log in (project.state / "runs").iterdir()) < 1.2 * (1 << 20)


def test_a_sub_workers_approval_request_reaches_only_the_user(computer):
    """A sub-worker's path that is too deep is refused."""
    script = f"chio-run --allow /workspace{'/a' * 100}:read -- true; chio-run -- touch new"
    with computer.start(script, shell=True, delegable=True, gate={"standard_change": "ask"}, stderr=PIPE) as lead:
        (call,) = wait_until(computer.waiting)
        wait_until(lambda: any(f"chioctl approve {call.id}" in message for message in lead.messages))
        computer.deny(call)
        heard = lead.communicate()[1]
    assert b"too deep" in heard and call.id.encode() not in heard


def test_help_in_a_sandbox_lists_only_what_a_sub_worker_takes(project):
    listed = ok(project.run("--", "chio-run", "--help")).stdout
    assert "--share BPS" in listed and "--no-guard" not in listed


def test_a_sub_workers_supervisor_refuses_a_place_to_write_that_the_launch_lacked(project):
    project.write("src/file")
    spec = resolved(project, "--delegable", "--allow", "/workspace:read", "--allow", "/workspace/src:write").spec
    plan = make_plan(spec, StateDir.from_environment(project.env), project.env)

    def writing(name):
        blank = dict.fromkeys(Narrowing.__struct_fields__)
        return narrowed_plan(plan, Narrowing(**blank | {"grant": {name: frozenset({"write"})}})).spec.grant

    assert writing("/workspace/src/file") == {"/workspace/src/file": {"write"}}
    for name in ("/workspace", "/workspace/src2", "/workspace/src/../docs", "/"):
        with pytest.raises(DelegationError, match="only where its coordinator could"):
            writing(name)
