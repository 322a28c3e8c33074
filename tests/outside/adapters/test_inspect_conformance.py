"""Inspect's own checks, all in one sandbox."""

import os

import anyio
import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

SWITCHING_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
WAITING = [name for name in self_check.__all__ if "timeout_kills" in name]  # for 7 seconds each


def in_a_sandbox(use):
    async def main():
        provider = registry_find_sandboxenv("chio")
        environments = await provider.sample_init("checks", None, {})
        try:
            return await use(environments["default"])
        finally:
            await provider.sample_cleanup("checks", None, environments, False)

    return anyio.run(main)


def test_every_check_passes_but_for_switching_users():
    outcomes = {}

    async def check(name, sandbox):
        try:
            outcomes[name] = await getattr(self_check, name)(sandbox)
        except Exception as error:
            outcomes[name] = error

    async def use(sandbox):
        async with anyio.create_task_group() as waiting:
            for name in sorted(set(self_check.__all__) - SWITCHING_USERS):
                waiting.start_soon(check, name, sandbox) if name in WAITING else await check(name, sandbox)

    in_a_sandbox(use)
    assert {name: error for name, error in outcomes.items() if error} == {}
    assert len(outcomes) == len(self_check.__all__) - 3 > 40


def test_another_user_is_refused_and_the_own_one_is_not():
    async def use(sandbox):
        await sandbox.write_file("file", "mine", user=str(os.geteuid()))
        for call in (
            sandbox.exec(["rm", "file"], user="nobody"),
            sandbox.write_file("file", "theirs", user="nobody"),
            sandbox.read_file("file", user="nobody"),
            sandbox.connection(user="nobody"),
        ):
            with pytest.raises(SandboxUserUnsupportedError, match="nobody"):
                await call
        return await sandbox.read_file("file")

    assert in_a_sandbox(use) == "mine"
