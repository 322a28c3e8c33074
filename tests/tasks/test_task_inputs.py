"""Tasks, their files and their git URLs. None of this needs Ray."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from chio_sandbox import InputError, Task
from chio_sandbox.tasks import checkouts, task_file
from support import forge
from support.project import ok

TWO = [
    {"project": "app", "command": "echo 'a; b'", "labels": {"seed": 1}},
    {"project": "git@h.invalid:r", "command": ["é"]},
]
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TWO)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(TWO, indent=2).encode(),
    ],
    ids=["lines", "windows", "utf-16", "array"],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "tasks").write_bytes(content)
    assert [(task.project, task.command, task.labels) for task in task_file.read(f"{tmp_path}/tasks")] == [
        (f"{tmp_path}/app", ["echo", "a; b"], {"seed": "1"}),
        ("git@h.invalid:r", ["é"], {}),
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"project": "a", "comand": "x"}', r"task 3 \(line 3\).*did you mean command"),
        ('{"project": "a", "command": "x", "command": "y"}', "given twice"),
        ('{"project": "a", "command": "make && make test"}', "no shell runs it"),
        ('{"project": "a"}', "no command"),
        ('{"command": "x"}', "no project"),
        ('{"project": "a", "command": "x", "timeout": "soon"}', "not a duration"),
        ('{"project": "a", "command": "x", "ref": "main"}', "is a directory"),
        ('{"project": "a", "command": "x \'"}', "no closing quotation"),
        ('{"project": "a", "command": "x", "labels": {"chio.attempt": "1"}}', "chio.attempt"),
        ('{"project": "a",', "not valid JSON.*line 3"),
    ],
)
def test_a_fault_in_a_file_is_named(tmp_path, line, said):
    (tmp_path / "tasks").write_text(LINES + line)
    with pytest.raises(InputError, match=said):
        task_file.read(f"{tmp_path}/tasks")


@pytest.mark.parametrize(
    ("url", "ref"),
    [
        ("ext::true", None),
        ("fd::3", None),
        ("-oOption=x:path", None),
        ("ssh://-oOption=x/path", None),
        ("host.invalid:-path", None),
        ("helper://host.invalid/a", None),
        ("https://host.invalid/a", "--upload-pack=true"),
        ("https://host.invalid/a", "main:refs/heads/other"),
        ("https://me:CANARY@host.invalid/a", None),
        ("https://me:CANARY/rest@host.invalid/a", None),
        ("https://CANARY/rest@host.invalid/a", None),
        ("ssh://me:CANARY/rest@host.invalid/a", None),
        ("https://CANARY@host.invalid/a", None),
        ("https://host.invalid/a?token=CANARY", None),
        ("ssh://me:CANARY@host.invalid/a", None),
        ("me:CANARY@host.invalid:a", None),
    ],
)
def test_an_unsafe_url_or_ref_is_refused_without_being_quoted(url, ref):
    with pytest.raises(InputError) as refusal:
        Task(url, "true", ref=ref)
    assert "CANARY" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["https://h.invalid:8443/a/b.git", "ssh://git@h.invalid:22/a", "h.invalid:/a", "file:///a"]
)
def test_a_usual_url_is_kept_as_it_is(url):
    assert Task(url, "true", ref="release/1.0").project == url


@pytest.fixture
def origin(project, environment):
    project.write(".gitattributes", "* filter=marking\n")
    commit = "git add . && git -c user.name=n -c user.email=n@example.invalid commit -qm"
    ok(project.native("sh", "-ec", f"git init -q; echo 1 > file; {commit} 1; git tag v1; echo 2 > file; {commit} 2"))
    return project.workspace.as_uri()


def test_a_url_is_fetched_once_at_its_ref(project, origin):
    project.write("../home/.gitconfig", f'[uploadpack]\npackObjectsHook = "echo >> {project.top}/fetches;"\n')
    with ThreadPoolExecutor() as pool:
        ((tree, commit),) = set(pool.map(lambda _: checkouts.checkout("batch", origin, "v1", lambda: None), range(3)))

    assert Path(tree, "file").read_text() == "1\n"
    assert commit == ok(project.native("git", "rev-parse", "v1")).stdout.strip()
    assert project.read("../fetches") == "\n"
    assert Path(checkouts.checkout("batch", origin, None, lambda: None)[0], "file").read_text() == "2\n"
    checkouts.remove("batch")
    assert not os.path.exists(tree)


def test_a_checkout_starts_no_hook_or_filter(project, origin):
    for hook in ("post-checkout", "reference-transaction"):
        project.write(f"../hooks/{hook}", f"#!/bin/sh\ntouch {project.top}/hooked\n", 0o755)
    smudge = f'[filter "marking"]\nsmudge = "touch {project.top}/filtered; cat"\n'
    project.write("../home/.gitconfig", f"[core]\nhooksPath = {project.top}/hooks\n{smudge}")
    marks = [project.top / "hooked", project.top / "filtered"]

    checkouts.checkout("batch", origin, None, lambda: None)

    assert not any(mark.exists() for mark in marks)
    subprocess.run(["git", "clone", "-q", origin, project.top / "control"], check=True)
    assert all(mark.exists() for mark in marks)


def test_a_failed_fetch_says_why_and_can_be_tried_again(project, origin):
    with pytest.raises(InputError, match=r"git fetch failed.*v2"):
        checkouts.checkout("batch", origin, "v2", lambda: None)
    ok(project.native("git", "tag", "v2"))
    assert Path(checkouts.checkout("batch", origin, "v2", lambda: None)[0], "file").read_text() == "2\n"


def test_a_nodes_login_fetches_over_http_and_shows_nowhere(project, environment):
    with forge.running(project.top, name="127.0.0.1", is_tls=False) as server:
        head = forge.git("-C", forge.repository(server.root / "app.git"), "rev-parse", "main").strip()
        url, listed = f"{server.url}/app.git", []
        with pytest.raises(InputError, match="could not read Username"):
            checkouts.checkout("batch", url, None, lambda: None)

        def list_processes(handler, *request):
            for each in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    listed.extend(each.cmdline())
            forge.Handler.git(handler, *request)

        server.RequestHandlerClass = type("Listing", (forge.Handler,), {"git": list_processes})
        project.write("../home/.git-credentials", f"http://me:{forge.TOKEN}@{server.host}\n")
        project.write("../home/.gitconfig", "[credential]\nhelper = store\n")
        tree, commit = checkouts.checkout("batch", url, None, lambda: None)

    assert commit == head
    assert url in listed
    assert forge.TOKEN not in " ".join(listed)
    assert not any(forge.TOKEN.encode() in file.read_bytes() for file in Path(tree).rglob("*") if file.is_file())


def test_an_error_leaves_out_a_login_that_the_node_put_in_the_url(project, environment):
    project.write("../home/.gitconfig", '[url "http://127.0.0.1:no/CANARY@127.0.0.1/"]\ninsteadOf = h.invalid:\n')
    with pytest.raises(InputError, match="git fetch failed") as failure:
        checkouts.checkout("batch", "h.invalid:app", None, lambda: None)
    assert "CANARY" not in str(failure.value)
