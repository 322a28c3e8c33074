"""No test touches the real /etc: it is replaced in a private mount namespace, or the path is, in this process."""

import hashlib
import json
import os
import sys
import textwrap

import pytest

from chio_sandbox.admin.allowing import allow
from chio_sandbox.cli.commands import changes
from chio_sandbox.config import system_file
from chio_sandbox.config.options import RunOptions
from chio_sandbox.diagnostics.why import bindings
from chio_sandbox.errors import InputError
from chio_sandbox.kernel.calls import Call
from chio_sandbox.policy import resolve
from chio_sandbox.runs.running import PreparedRun
from chio_sandbox.store.state_dir import StateDir
from support import loopback
from support.launching import on_altered_host
from support.project import REPOSITORY, ok
from support.puppet import patched
from support.settings import USER_FILE, resolved

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a file of root's")


@pytest.fixture
def system(project, monkeypatch):
    def write(content):
        path = project.write("../etc/system.toml", content)
        monkeypatch.setattr(resolve, "SYSTEM_FILE", str(path))
        monkeypatch.setattr(system_file, "_require_only_root_can_change", lambda path: None)
        return path

    return write


@pytest.mark.parametrize(
    ("content", "words", "said"),
    [
        ('require.guards = ["secrets"]', "--no-guard secrets", "can't be switched off"),
        ('gate.normal_change = "ask"', "--gate normal_change=allow", "sets normal_change to ask"),
        ('grant.expires = "1h"', "--expires 2h", "limits expires to 1h"),
        ("grant.budget = 5", "--budget 5.01", "limits budget to USD 5.00"),
        ('limits.memory = "1G"', "--memory 2G", "limits memory to 1G"),
        ('permit.hosts = ["*.a.invalid"]', "--net b.invalid", "/net/b.invalid is not permitted"),
        ('permit.hosts = ["a.invalid"]', "--allow /net/a.invalid:22:connect", "is not permitted"),
        ("permit.hosts = []", "--net *", "is not permitted"),
        ('permit.routes = ["anthropic"]', "--model openai", "/models/openai is not permitted"),
        ("permit.tools = []", "--tool tracker", "/tools/tracker is not permitted"),
        ('forbid.options = ["--env"]', "--env A=b", "--env is forbidden"),
        ('forbid.options = ["-r"]', "--resource /d=../home --allow /d:read", "needs --read"),
        ('forbid.options = ["delegable"]', "--allow /workspace:read,delegate", "needs --delegable"),
        ('permit.hosts = ["*"]', "--net unix:/run/none.sock", "/net/unix:/run/none.sock is not permitted"),
        ('permit.credentials = ["github/read"]', "--credential gitlab", "/credentials/gitlab is not permitted"),
        ('forbid.options = ["--publish"]', "--publish 8000", "--publish is forbidden"),
        ('forbid.options = ["--ask"]', "--ask", "--ask is forbidden"),
        ('forbid.options = ["--sign-in"]', "--runner claude --sign-in", "--sign-in is forbidden"),
        ('permit.hosts = ["a.invalid"]', "--runner claude --sign-in", "is not permitted"),
        ("grant.budget = 5", "--runner claude --sign-in", "no budget bounds an agent that signs in"),
        ('labels.site = "lab"', "--label site=home", "fixes site as lab"),
    ],
)
def test_an_option_that_goes_beyond_it_is_refused_with_the_file_s_name(project, system, content, words, said):
    path = system(content)
    with pytest.raises(InputError, match=said) as raised:
        resolved(project, *words.split())
    assert str(path) in str(raised.value)


@pytest.mark.parametrize(
    ("content", "own", "said"),
    [
        ('require.guards = ["secrets"]', 'run.no_guards = ["secrets"]', "can't be switched off"),
        ('forbid.options = ["env"]', 'run.env = ["TOKEN"]', "config.toml: env is forbidden"),
        ('forbid.options = ["env"]', 'run.sign_in = { enabled = true, env = ["TOKEN"] }', "env is forbidden"),
        ('forbid.options = ["publish"]', "run.publish = [8000]", "config.toml: publish is forbidden"),
        ('forbid.options = ["-r"]', 'run.instructions = { "a.md" = "~/a.md" }', "instructions is forbidden"),
        ('forbid.definitions = ["tools"]', 'tools.a.command = ["true"]', "tools is forbidden"),
        (
            'permit = { routes = ["openai"], hosts = ["api.openai.com"] }',
            'models.openai.base_url = "https://elsewhere.invalid/v1"\n'
            'grant = { budget = 1, resources = { "/models/openai" = ["invoke"] } }',
            "the route openai is at elsewhere.invalid:443",
        ),
    ],
)
def test_a_user_s_file_is_bound_as_an_option_is(project, system, content, own, said):
    system(content)
    project.write(USER_FILE, own)
    project.env["OPENAI_API_KEY"] = "key"
    with pytest.raises(InputError, match=said):
        resolved(project)


def test_it_lowers_defaults_and_files_and_raises_nothing(project, system):
    system("""
        grant = { expires = "1h", max_calls = 9, budget = 5 }
        limits = { memory = "1G", pids = 100000, timeout = "1h" }
        gate = { normal_change = "ask", standard_change = "ask" }
    """)
    project.write(USER_FILE, 'limits.memory = "8G"\ngate = { normal_change = "allow", standard_change = "deny" }')
    found = resolved(project, "--timeout", "1m")
    spec, limits = found.spec, found.spec.limits
    assert (spec.expires, spec.max_calls, spec.budget_cents) == (3600, 9, None)
    assert (limits.memory, limits.pids, limits.timeout) == (1 << 30, 4096, 60)
    assert spec.gate == {"normal_change": "ask", "standard_change": "deny"}
    assert len(found.notices) == 1 and "limits memory to 1G" in found.notices[0]


def test_a_ceiling_caps_each_run_under_a_fleet_grant(project, computer, system):
    grant = computer.grant(to="a", fleet=True, expires_in="2h")
    system('grant = { expires = "1h", max_calls = 0 }')
    assert resolved(project, "--grant", grant.id).spec.expires == 3600
    assert [each.term for each in computer.why("src", grant=grant).verdicts if each.refusal] == ["calls"]


def test_it_binds_the_api_and_grants_from_before_it(project, computer, system):
    lasting = computer.grant(to="a", expires_in="2h")
    online = computer.grant(to="a", expires_in="1m", resources={"/net/b.invalid": "connect"})
    system('grant.expires = "1h"\npermit.hosts = ["a.invalid"]\nforbid.options = ["write"]')
    for attempt, said in (
        (lambda: computer.whoami(grant=lasting), "presented goes too far"),
        (lambda: computer.whoami(grant=online), "is not permitted"),
        (lambda: computer.whoami(write=project.home), "write is forbidden"),
        (lambda: computer.grant(to="a", expires_in="2h"), r"expires_in: .* limits expires"),
    ):
        with pytest.raises(InputError, match=said):
            attempt()
    wide = {"resources": {"/net/*.invalid": "connect"}}
    assert computer.why("/net/a.invalid:443", **wide).allowed
    assert "system.toml does not permit the host" in computer.why("/net/b.invalid:443", **wide).describe()


def test_a_pattern_can_t_be_passed_by_showing_its_files_as_runtime(project, computer, system):
    key = project.write("../tools/deep/a.txt")
    system(f'[[rules]]\nname = "keys"\ndeny = ["read"]\npaths = ["{project.top}/t*/**/*.txt"]')
    options = RunOptions(cwd=str(project.workspace), runtime=(str(key.parent),))
    with pytest.raises(InputError, match="the rule keys can't hold"):
        bindings(computer._state, options)


def test_the_kernel_judges_each_kind_of_call(project, system):
    system('permit = { hosts = ["a.invalid:22"], routes = [], tools = ["tracker/list"] }')
    limits = resolved(project).spec.system
    admitted = [("net", "connect", {"host": "a.invalid"}), ("tools.tracker", "list", {}), ("process", "exec", {})]
    refused = [
        ("net", "connect", {"host": "a.invalid", "port": 443}),
        ("credentials.forge", "read", {"host": "b.invalid", "port": 22}),
        ("tools.tracker", "delete", {}),
        ("models", "openai", {}),
    ]
    assert [limits.objection(Call(*each), {}) for each in admitted] == [None] * 3
    assert all(limits.file in limits.objection(Call(*each), {}) for each in refused)


@pytest.mark.parametrize(
    "content",
    [
        "[permit",
        'permit.host = ["a.invalid"]',
        'permit.hosts = "a.invalid"',
        'run.read = ["/"]',
        'grant.resources = { "/net/a.invalid" = ["connect"] }',
        "grant.delegable = true",
        'require.guards = ["secret"]',
        'forbid.options = ["--evn"]',
        'forbid.options = ["net"]',
        "rules = 5",
    ],
)
def test_a_damaged_or_widening_file_stops_every_run(project, system, content):
    path = system(content)
    with pytest.raises(InputError, match=f"nothing runs until .*{path}"):
        resolved(project)


@as_root
@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.chmod(0o664),
        lambda file: os.chown(file, 54321, 0),
        lambda file: (file.unlink(), file.parent.chmod(0o1777)),
        lambda file: (file.unlink(), file.symlink_to("gone")),
        lambda file: (file.unlink(), os.mkfifo(file, 0o644)),
    ],
)
def test_a_file_that_others_could_change_stops_every_run(project, spoil):
    file = project.write("../etc/system.toml", b"\xef\xbb\xbf# empty\r\n", mode=0o644)
    assert system_file.read(str(file), "/home/none")
    spoil(file)
    with pytest.raises(InputError, match="nothing runs until"):
        system_file.read(str(file), "/home/none")


@as_root
def test_it_binds_a_real_run_and_its_subworker(project):
    project.write(".env", "TOKEN=canary")
    project.write("../home/private/note", "canary")
    project.write("../home/private/tool/note", "canary")
    (stage := project.top / "stage").mkdir()
    with loopback.files(project.workspace) as server:
        content = textwrap.dedent(f"""
            require.guards = ["secrets"]
            permit.hosts = ["{loopback.REMOTE}:{server.port}"]
            labels.site = "lab"
            rules = [{{ name = "private", deny = ["read"], paths = ["~/private"] }}]
        """)
        setup = f"""
            rebuild("/etc", "{stage}", without="chio")
            os.mkdir("{stage}/chio", 0o755)
            Path("{stage}/chio/system.toml").write_text({content!r})
            bind("{stage}", "/etc")
        """
        reach = f"cat .env {project.home}/private/note {project.home}/private/tool/note; curl -s https://b.invalid"
        script = f"""
            curl -sf http://{loopback.REMOTE}:{server.port}/ > /dev/null && echo reached
            {reach}; chio-run --allow /workspace:read --net '*.invalid' -- sh -c '{reach}'
        """
        flags = "--delegable", "--net", "*.invalid", "--net", f"{loopback.REMOTE}:{server.port}", "-r", ".env"
        result = on_altered_host(project, setup, "chio-run", *flags, "-r", "../home/private", "--", "sh", "-c", script)
    assert result.stdout == "reached\n", result.stderr
    for said in ("since /etc/chio/system.toml requires that guard", "change the rule in /etc/chio/system.toml"):
        assert said in result.stderr
    explained = project.ctl("why", "last").stdout  # by what the log says, since the file is not there now
    assert "ask an administrator" in explained and "--net" not in explained
    logs = [list(map(json.loads, log.read_text().splitlines())) for log in (project.state / "runs").iterdir()]
    assert len(logs) == 2
    for launch, *rest in logs:
        stated = launch["action"]["parameters"]
        assert stated["labels"] == {"site": "lab"}
        assert stated["policy"]["system"]["sha256"] == hashlib.sha256(content.encode()).hexdigest()
        reasons = [each["decision"].get("reason") for each in rest if "decision" in each]
        assert "/etc/chio/system.toml does not permit the host b.invalid:443" in reasons


def test_it_binds_a_resumed_run_and_a_confined_tool_server(project, computer, system):
    computer.run(["true"], env={"A": "b"}, check=True)
    system('forbid.options = ["--env"]\npermit.hosts = []')
    with pytest.raises(InputError, match="--env is forbidden"):
        PreparedRun(RunOptions(resume="last", cwd=str(project.workspace)))
    project.write(USER_FILE, '[tools.a]\ncommand = ["/bin/true"]\ngrant = { net = ["b.invalid"] }')
    with pytest.raises(InputError, match=r"tools\.a\.grant: /net/b\.invalid is not permitted"):
        resolved(project, "--tool", "a")


@as_root
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mode", "guard", "said"),
    [(0o755, "host-executed", "ran"), (0o755, "secrets", "can't be switched off"), (0o700, "secrets", "everyone read")],
)
def test_it_binds_an_ordinary_user_even_if_it_is_closed_to_them(project, ordinary_project, mode, guard, said):
    (stage := project.top / "stage").mkdir()
    setup = f"""
        rebuild("/etc", "{stage}", without="chio")
        os.mkdir("{stage}/chio", {mode})
        Path("{stage}/chio/system.toml").write_text('require.guards = ["secrets"]')
        bind("{stage}", "/etc")
    """
    ordinary_project.native("true")  # so that its files are that user's
    reach = map(os.path.realpath, (ordinary_project.top, REPOSITORY, sys.prefix, sys.base_prefix))
    switch = sys.executable, "-I", REPOSITORY / "tests/support/as_user.py", str(ordinary_project.uid), *reach, "--"
    command = "chio-run", "--no-guard", guard, "--", "echo", "ran"
    result = on_altered_host(
        project, setup, *switch, *command, cwd=ordinary_project.workspace, env=ordinary_project.env
    )
    assert result.stdout == "ran\n" if said == "ran" else said in result.stderr, result.stderr


def test_it_binds_what_is_added_to_a_live_run(project):
    path = project.write(
        "../etc/system.toml",
        'grant.budget = 3\npermit.hosts = ["a.invalid", "api.openai.com"]\nforbid.options = ["-w"]',
    )
    patch = f"""if True:
        from chio_sandbox.config import system_file
        from chio_sandbox.policy import resolve
        resolve.SYSTEM_FILE, system_file._require_only_root_can_change = "{path}", len"""
    project.env["OPENAI_API_KEY"] = "key"
    state, data = StateDir(str(project.state)), str(project.write("../data/file").parent)
    with patched(project, patch, "--model", "openai", "--budget", "1") as worker:
        assert worker("1") == 1
        for added in ({"budget": "2"}, {"net": ("a.invalid",)}, {"read": (data,)}):
            allow(state, "last", RunOptions(**added))
        for added in ({"budget": "0.01"}, {"net": ("b.invalid",)}, {"write": (data,)}):
            with pytest.raises(InputError, match=str(path)):
                allow(state, "last", RunOptions(**added))


@pytest.mark.parametrize("command", [changes.apply, changes.undo])
def test_a_required_guard_holds_outside_a_run_too(system, command):
    system('require.guards = ["host-executed"]')
    with pytest.raises(InputError, match="can't be switched off"):
        command.make_context("", ["--no-guard", "host-executed"])


def test_what_a_resumed_run_fills_in_counts_as_no_option(project, environment, system):
    project.write(USER_FILE, 'run.home = "kept"')
    ok(project.sh("touch made", "--fork"))
    project.write(USER_FILE, "")
    ok(project.run("--resume", "last"))
    system('forbid.options = ["--home", "--in-fork", "--workspace"]')
    resuming = {"resume": "last", "cwd": str(project.workspace)}
    PreparedRun(RunOptions(**resuming))
    with pytest.raises(InputError, match="--home is forbidden"):
        PreparedRun(RunOptions(**resuming, home="kept"))
