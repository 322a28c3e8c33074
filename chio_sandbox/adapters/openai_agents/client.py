"""Making, resuming and deleting the SDK's sessions."""

import asyncio
import uuid
from typing import Any

from agents import sandbox as sdk
from agents.sandbox.session import BaseSandboxClient, Dependencies, Instrumentation, SandboxSession, SandboxSessionState
from agents.sandbox.snapshot import NoopSnapshot, SnapshotBase
from agents.sandbox.snapshot_defaults import default_local_snapshot_base_dir

from chio_sandbox import InputError
from chio_sandbox.adapters.openai_agents.session import WORKSPACE, ChioSession, ChioSessionState, check_manifest
from chio_sandbox.adapters.settings import ChioSettings


class ChioSandboxClient(BaseSandboxClient[None]):
    """The settings stay here and out of a session's state, so that an edited state can't widen a resumed run."""

    backend_id = "chio"
    supports_default_options = True

    def __init__(
        self,
        *,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **settings: Any,
    ) -> None:
        self.settings = ChioSettings(**settings)
        self._instrumentation, self._dependencies = instrumentation, dependencies

    async def create(
        self,
        *,
        snapshot: sdk.SnapshotSpec | SnapshotBase | None = None,
        manifest: sdk.Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        manifest = manifest or sdk.Manifest()
        if options is not None:
            raise InputError("ChioSandboxClient takes no options", "give the settings to its constructor")
        if manifest.root != WORKSPACE:
            raise InputError(
                f"the manifest's root can't be {manifest.root}", "leave it out; project= starts from a host's directory"
            )
        # Unasked, the runner would archive every workspace on the host. The fork serves as well, and can be reviewed.
        is_unasked = snapshot == sdk.LocalSnapshotSpec(base_path=default_local_snapshot_base_dir())
        session_id = uuid.uuid4()
        state = ChioSessionState(
            session_id=session_id,
            manifest=manifest,
            snapshot=sdk.resolve_snapshot(None if is_unasked else snapshot, str(session_id)),
            fork_is_snapshot=is_unasked,
        )
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, ChioSessionState):
            raise InputError(f"ChioSandboxClient can't resume a session of {state.type}", "use that sandbox's client")
        check_manifest(state.manifest)
        state.assert_path_grants_rebound()
        if self.settings.project is not None and not isinstance(state.snapshot, NoopSnapshot):
            raise InputError("a project can't have a snapshot", "leave it out; the session's fork keeps the changes")
        # /workspace is only a symlink, which `find` and `ls -l` don't follow.
        computer = await asyncio.to_thread(self.settings.computer)
        state.manifest = state.manifest.model_copy(update={"root": str(computer.path)})
        return self._wrap_session(ChioSession(state, self.settings), instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """The runner calls this even before a pause, so a fork that holds the only copy of some work stays."""
        await session._inner.shutdown()
        state, settings = session.state, self.settings
        if not isinstance(state, ChioSessionState):
            raise InputError(f"ChioSandboxClient can't delete a session of {state.type}", "use that sandbox's client")
        if not (settings.keep or settings.project or state.fork_is_snapshot):
            if fork := await asyncio.to_thread(settings.find_fork, state.fork):
                await asyncio.to_thread(fork.discard)
            state.fork = None
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, ChioSessionState)
