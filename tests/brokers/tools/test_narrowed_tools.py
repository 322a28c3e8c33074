"""Rules about arguments, and servers with a grant of their own, in real sandboxes."""

import json
import os
import sys
import tomllib
from functools import partial

import pytest

from support import loopback, scripted_tools
from support.project import ok
from support.settings import one_line

TOKEN = "token-5f1c9e77"
COMMAND = json.dumps([sys.executable, "-IS", scripted_tools.__file__, os.devnull])
CLIENT = """
import json, os, urllib.request
def call(tool, **arguments):
    asked = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    with urllib.request.urlopen(os.environ["CHIO_TOOL_OWN_URL"], json.dumps(asked).encode()) as reply:
        print(json.load(reply)["result"]["content"][0]["text"])
"""
RULE = """
[[rules]]
name = "ours"
deny = ["invoke"]
paths = ["/tools/own/change"]
unless = { repo = "acme/*" }
"""


def settings(project, more=""):
    text = f'[tools.own]\ncommand = {COMMAND}\nenv = ["TRACKER_TOKEN"]\n{more}'
    project.env |= {"TRACKER_TOKEN": TOKEN, "OTHER_TOKEN": "other"}
    return ("--config", project.write("../tools.toml", text))


def evaluating(*sources):
    return CLIENT + "".join(f"call('evaluate', source={source!r})\n" for source in sources)


def launches(project):
    firsts = (json.loads(log.read_text().splitlines()[0]) for log in project.state.glob("runs/*.jsonl"))
    return {each["metadata"]["agent"]: (each["metadata"]["run"], each["action"]["parameters"]) for each in firsts}


@pytest.mark.thorough
def test_a_rule_travels_with_a_grant_and_keeps_the_arguments_out_of_the_log(project):
    flags = settings(project)
    rules = project.write("chio.toml", RULE)
    ok(project.ctl("grant", "--to", "fixer", "--tool", "own", *flags))
    rules.unlink()

    result = ok(
        project.python(
            f"{CLIENT}\ncall('change', repo='acme/a'); call('change', repo='CANARY')", "--grant", "last", *flags
        )
    )

    allowed, refused = result.stdout.splitlines()
    assert ("acme/a" in allowed, refused.endswith("the rule ours denies it for its repo")) == (True, True)
    assert f"change the rule in {rules}, and issue a new grant" in result.stderr
    assert project.denials()[-1][1] == "ours"
    assert "CANARY" not in json.dumps(project.all_receipts())
    assert "unless repo is acme/*" in ok(project.ctl("grants", project.receipts()[0]["capability_id"])).stdout
    assert "the rule ours" in project.ctl("why", "last").stdout
    assert tomllib.loads(ok(project.ctl("learn", "last")).stdout)["rules"][0]["unless"] == {"repo": ["acme/*"]}


def test_a_server_with_a_grant_has_that_grant_alone_and_a_linked_log(each_user):
    top = each_user.top
    each_user.env |= {"NODE_PATH": f"/usr/lib:{each_user.workspace}/docs", "RUBYLIB": "/usr/lib"}
    for name in ("docs/page", "docs/hidden", "src/code", "../outside/file", "../out/kept"):
        each_user.write(name, name)
    each_user.write("chio.toml", '[[rules]]\nname = "hide"\ndeny = ["read"]\npaths = ["/workspace/docs/hidden"]')
    echoing = partial(loopback.tcp, loopback.echo, address="127.0.0.1")
    with echoing() as granted, echoing() as other:
        ports = [each.server_address[1] for each in (granted, other)]
        grant = f'grant = {{ allow = ["/workspace/docs:read"], write = ["out"], net = ["localhost:{ports[0]}"] }}'
        names = ("workspace/docs/page", "workspace/docs/hidden", "workspace/src/code", "outside/file")
        source = evaluating(
            *(f"open('{top}/{name}').read()" for name in names),
            f"open('{top}/out/kept', 'w').write('changed')",
            *(f"__import__('socket').create_connection(('localhost', {port})).send(b'x')" for port in ports),
            "[name for name in os.environ if 'TOKEN' in name]",
            "[os.environ.get(name) for name in ('NODE_PATH', 'RUBYLIB')]",
            "subprocess.Popen(['sleep', '300']) and __import__('threading').Timer(300, print).start()",
        )
        result = ok(each_user.python(source, "--tool", "own", *settings(each_user, grant)))

    assert [json.loads(line)[0] for line in result.stdout.splitlines()] == [
        *("docs/page", "PermissionError", "FileNotFoundError", "FileNotFoundError", 7),
        *(1, "ConnectionRefusedError", ["TRACKER_TOKEN"], [None, "/usr/lib"], None),
    ]
    (run, _), (served, launch) = (launches(each_user)[agent] for agent in ("default", "tools.own"))
    assert (launch["parent_run"], launch["serves"]) == (run, "own")
    assert f"refused (run {served}); see 'chioctl receipts --run {served} --outcome deny'" in result.stderr
    assert [json.loads(line)["status"] for line in ok(each_user.ctl("verify", "--json")).stdout.splitlines()] == [
        "ok"
    ] * 2
    assert TOKEN not in "".join(log.read_text() for log in each_user.state.glob("runs/*.jsonl"))
    first = json.loads(ok(each_user.ctl("receipts", "--json", "--run", "last")).stdout.splitlines()[0])
    assert first["metadata"]["run"] == run
    assert first["capability_id"] in ok(each_user.ctl("revoke", "last")).stdout
    ok(each_user.ctl("undo", run))
    assert each_user.read("../out/kept") == "../out/kept"


@pytest.mark.thorough
def test_a_confined_server_works_in_the_runs_fork_and_learn_leaves_its_use_out(project):
    file = project.write("notes/file", "before")
    flags = settings(project, 'grant = { allow = ["/workspace/notes:read,write"] }')
    source = evaluating(f"open('{file}', 'w').write('after')")

    ok(project.python(source, "--tool", "own", "--fork", *flags))

    assert (file.read_text(), "+after" in ok(project.ctl("diff", "last")).stdout) == ("before", True)
    learnt = tomllib.loads(ok(project.ctl("learn", launches(project)["default"][0])).stdout)
    assert "/workspace/notes" not in str(learnt["grant"])
    assert "own grant, which may be wider" in ok(project.ctl("report")).stdout
    assert learnt["tools"]["own"]["grant"] == {"allow": ["/workspace/notes:read,write"]}


@pytest.mark.parametrize(
    ("grant", "words"),
    [
        ('{ allow = ["/workspace:read,delegate"] }', "can't delegate"),
        ('{ hosts = ["a.invalid"] }', "unknown key"),
        ('{ read = ["missing"] }', "missing"),
    ],
)
def test_a_bad_grant_stops_the_launch(project, grant, words):
    one_line(
        project.run("--tool", "own", *settings(project, f"grant = {grant}"), "--", "true"), 125, "own.grant", words
    )


@pytest.mark.parametrize(
    ("grant", "flags"), [('{ runtime = ["code"] }', ("-w", "../code")), ('{ write = ["code"] }', ("--tool", "other"))]
)
def test_neither_a_worker_nor_a_confined_server_may_write_what_a_server_runs(project, grant, flags):
    script = project.write("../code/other.py")
    other = f"[tools.other]\ncommand = {json.dumps([sys.executable, str(script)])}"

    result = project.run("--tool", "own", *flags, *settings(project, f"grant = {grant}\n{other}"), "--", "true")

    one_line(result, 125, str(script.parent), "worker c")


@pytest.mark.thorough
def test_all_starts_of_a_confined_server_share_one_log_limit(project):
    flags = settings(project, 'grant = { allow = ["/workspace:read"] }\n[limits]\nlog = "1M"')
    project.write("file")
    flood = "[open('" + str(project.workspace) + "/file').close() for _ in range(5000)]"
    again = (
        f"for _ in range(3):\n    try: call('evaluate', source={flood!r})\n    except Exception as error: print(error)"
    )

    result = project.python(CLIENT + again, "--tool", "own", *flags)

    assert len(list(project.state.glob("runs/*.jsonl"))) == 2, result
    assert "receipt logs have reached their limit" in result.stdout + result.stderr
