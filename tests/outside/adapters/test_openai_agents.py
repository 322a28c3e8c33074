"""Real sandbox agents of the OpenAI Agents SDK, on its scripted model."""

import asyncio
import io
import socket
import tarfile
from pathlib import Path

import pytest
from agents import RunConfig, Runner, RunState, function_tool
from agents.sandbox import (
    ExecTimeoutError,
    ExecTransportError,
    LocalSnapshotSpec,
    Manifest,
    SandboxAgent,
    SandboxPathGrant,
    SandboxRunConfig,
    User,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.entries import File, InContainerMountStrategy, LocalDir, RcloneMountPattern, S3Mount
from agents.sandbox.errors import ExecNonZeroError
from agents.sandbox.manifest import Environment
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from chio_sandbox import Computer, InputError
from chio_sandbox.adapters.openai_agents import ChioSandboxClient

pytestmark = pytest.mark.anyio
LONG = 30_000  # milliseconds; a call returns as soon as its command exits


@pytest.fixture
def anyio_backend():
    return "asyncio"


def shell(command, **arguments):
    return "exec_command", {"cmd": command, "yield_time_ms": LONG, **arguments}


def agent(*calls, **options):
    """Each call is a function's name and arguments, or a patch."""
    steps = [
        ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id=f"call{number}", input=call)
        if isinstance(call, str)
        else function_call(*call, call_id=f"call{number}")
        for number, call in enumerate(calls)
    ]
    model = ScriptedModel([[step] for step in (*steps, assistant_message("Done."))])
    return SandboxAgent(name="worker", model=model, **options)


async def run(agent, client=None, input="Go.", **options):
    sandbox = SandboxRunConfig(client=client, **options)
    return await Runner.run(agent, input, max_turns=20, run_config=RunConfig(sandbox=sandbox, tracing_disabled=True))


def outputs(result):
    return [item.output.split("Output:\n")[-1] for item in result.new_items if item.type == "tool_call_output_item"]


async def test_an_agent_works_on_its_manifest_and_sees_nothing_of_the_host(project, empty):
    project.write("tools/greet", '#!/bin/sh\necho "$GREETING $(cat name)"\n', mode=0o755)
    secret = project.write("../secret", "the host's")
    manifest = Manifest(
        entries={"name": File(content=b"wrold\n"), "tools": LocalDir(src=Path("tools"))},
        environment=Environment(value={"GREETING": "hello"}),
    )
    worker = agent(
        "*** Begin Patch\n*** Update File: name\n@@\n-wrold\n+world\n*** End Patch",
        shell("tools/greet", workdir="/workspace"),
        shell(f"env | grep -c the-harness-key; cat {secret} 2>/dev/null; ln -s {secret} link"),
        "*** Begin Patch\n*** Update File: link\n@@\n-the host's\n+changed\n*** End Patch",
        default_manifest=manifest,
    )
    _, greeting, seen, patched = outputs(await run(worker, ChioSandboxClient()))

    assert (greeting, seen, "missing" in patched, secret.read_text()) == ("hello world\n", "0\n", True, "the host's")
    assert (list(project.home.rglob("*.tar")), list(empty.path.iterdir()), empty.ps()) == ([], [], [])
    (fork,) = empty.forks()
    assert "+world" in fork.diff()
    assert "/workspace/name" in {each.path for each in empty.history.receipts(labels={"harness": "openai-agents"})}


async def test_a_command_outlasts_its_call_and_takes_input_on_a_terminal():
    worker = agent(
        shell('test -t 0 && read word && echo "got $word"', tty=True, yield_time_ms=0),
        ("write_stdin", {"session_id": 1000, "chars": "caf\u00e9\n", "yield_time_ms": LONG}),
        shell("until [ -e go ]; do sleep 0.1; done; head -c 1M /dev/zero; touch went; exit 3", yield_time_ms=0),
        ("write_stdin", {"session_id": 1001, "chars": "x"}),
        shell("touch go; until [ -e went ]; do sleep 0.1; done"),
        ("write_stdin", {"session_id": 1001, "yield_time_ms": LONG, "max_output_tokens": 10}),
        shell("(until [ -e on ]; do sleep 0.1; done; echo late && touch survived) &"),
        shell("touch on; until [ -e survived ]; do sleep 0.1; done; echo yes"),
        shell("echo \0"),
    )
    result = await run(worker, ChioSandboxClient())
    said = outputs(result)
    assert ("got caf\u00e9" in said[1], "stdin is not available" in said[3], said[7]) == (True, True, "yes\n")
    assert "exited with code 3" in str(result.to_input_list())
    assert "null byte" in said[8]


async def test_a_paused_run_goes_on_in_the_same_fork_of_the_project(project):
    @function_tool(needs_approval=True)
    def confirm() -> str:
        return "confirmed"

    project.write("log", "first\n")
    project.write(".env", "PASSWORD=the-projects-secret\n")
    worker = agent(shell("echo second >> log"), ("confirm", {}), shell("cat log .env"), tools=[confirm])
    paused = await run(worker, ChioSandboxClient(project="."))
    state = await RunState.from_json(worker, paused.to_state().to_json())
    state.approve(*state.get_interruptions())
    result = await run(worker, ChioSandboxClient(project="."), state)

    assert outputs(result)[-1] == "first\nsecond\ncat: .env: Permission denied\n"
    assert project.read("log") == "first\n"
    (fork,) = Computer.open().forks()
    fork.apply()
    assert project.read("log") == "first\nsecond\n"


async def test_a_state_can_name_neither_another_projects_fork_nor_a_host_directory(project, empty):
    client = ChioSandboxClient()
    payload = client.serialize_session_state((await client.create()).state)
    payload["manifest"]["root"] = str(project.workspace)
    session = await client.resume(client.deserialize_session_state(payload | {"fork": Computer.open().fork().id}))
    assert session.state.manifest.root == str(empty.path)
    with pytest.raises(InputError, match="has no fork"):
        await session.start()


async def test_a_snapshot_that_was_asked_for_restores_the_workspace(project, empty):
    client = ChioSandboxClient()
    manifest = Manifest(entries={"passing": File(content=b"not for the archive", ephemeral=True)})
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=project.top), manifest=manifest) as first:
        await first.exec("mkdir dir; echo kept > dir/file; ln -s /usr/bin/env link")
    await client.delete(first)
    assert empty.forks() == []
    with tarfile.open(*project.top.glob("*.tar")) as archive:
        assert sorted(archive.getnames()) == [".", "./dir", "./dir/file", "./link"]

    async with await client.resume(
        client.deserialize_session_state(client.serialize_session_state(first.state))
    ) as second:
        assert (
            await second.exec("cat dir/file passing; readlink link")
        ).stdout == b"kept\nnot for the archive/usr/bin/env\n"


async def test_files_and_archives_go_through_admission(project):
    project.write("open/file", "old")
    project.write("shut/file", "old")
    project.write(".env", "PASSWORD=the-projects-secret\n")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("shut/new"))
    client = ChioSandboxClient(project=".", resources={"/workspace": ["read"], "/workspace/open": ["read", "write"]})
    async with await client.create() as session:
        await session.write(Path("/workspace/open/file"), io.BytesIO(b"new"))
        await session.extract("open/packed.tar", io.BytesIO(packed.getvalue()))
        assert (await session.read(Path("open/file"))).read() == b"new"
        assert sorted(Path(each.path).name for each in await session.ls("open")) == ["file", "packed.tar", "shut"]
        for error, call in (
            (WorkspaceArchiveWriteError, session.write(Path("shut/file"), io.BytesIO())),
            (WorkspaceArchiveReadError, session.read(Path(".env"))),
            (WorkspaceReadNotFoundError, session.read(Path("missing"))),
            (ExecNonZeroError, session.hydrate_workspace(io.BytesIO(packed.getvalue()))),
            (ExecNonZeroError, session.persist_workspace()),
            (ExecTimeoutError, session.exec("sleep 600", timeout=0.2)),
            (InputError, session.exec("true", user="nobody")),
        ):
            with pytest.raises(error):
                await call
    refused = Computer.open().history.receipts(run=session.state.run, outcome="deny")
    assert {each.path for each in refused} == {"/workspace/shut/file", "/workspace/shut/new", "/workspace/.env"}
    assert (project.read("open/file"), list(project.workspace.glob("*/*/*"))) == ("old", [])


async def test_what_a_sandbox_cannot_do_is_refused_before_it_starts(project, empty):
    storage = S3Mount(bucket="unused", mount_strategy=InContainerMountStrategy(pattern=RcloneMountPattern()))
    for words, manifest in {
        "root": Manifest(root=str(project.workspace)),
        "host_path": Manifest(extra_path_grants=(SandboxPathGrant(path="/data", host_path=str(project.workspace)),)),
        "mount storage": Manifest(entries={"data": storage}),
        "own user": Manifest(users=[User(name="other")]),
    }.items():
        with pytest.raises(InputError, match=words):
            await ChioSandboxClient().create(manifest=manifest)
    with pytest.raises(InputError, match="snapshot"):
        await ChioSandboxClient(project=".").create(snapshot=LocalSnapshotSpec(base_path=project.top))
    assert empty.forks() == []


async def test_a_revoked_session_is_not_started_again(empty):
    async with await ChioSandboxClient().create() as session:
        await session.pty_exec_start("trap '' TERM; sleep 600", yield_time_s=0)
        (grant,) = empty.grants()
        grant.revoke()
        while await session.running():
            await asyncio.sleep(0.05)
        for _ in range(2):
            with pytest.raises(ExecTransportError, match="revo"):
                await run(agent(), session=session)
    assert len(empty.history.runs()) == 1


async def test_a_published_port_is_the_sessions_exposed_one():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    server = "import socket; s = socket.create_server(('', 8000)); print(flush=True); s.accept()[0].send(b'hi')"
    async with await ChioSandboxClient(publish=[f"{port}:8000"]).create() as session:
        update = await session.pty_exec_start("python3", "-c", server, shell=False, yield_time_s=0)
        while not update.output:
            update = await session.pty_write_stdin(session_id=update.process_id, chars="")
        endpoint = await session.resolve_exposed_port(8000)
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        assert await reader.read() == b"hi"
        writer.close()


async def test_a_snapshot_whose_tar_hangs_times_out(project, empty, monkeypatch):
    monkeypatch.setattr("chio_sandbox.adapters.openai_agents.session._TAR_SECONDS", 0.5)
    manifest = Manifest(environment=Environment(value={"PATH": "/tmp:/usr/bin:/bin"}))
    async with await ChioSandboxClient().create(manifest=manifest) as session:
        assert (await session.exec("echo 'exec sleep 600' > /tmp/tar; chmod +x /tmp/tar")).ok()
        for call in (session.persist_workspace(), session.hydrate_workspace(io.BytesIO())):
            with pytest.raises(ExecTimeoutError):
                await call
