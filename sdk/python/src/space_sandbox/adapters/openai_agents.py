"""A sandbox client for the OpenAI Agents SDK: `SandboxRunConfig(client=SpaceSandboxClient())`."""

import io
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.session.tar_workspace import validate_workspace_tar_for_extraction
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, User
from pydantic import Field

from .. import AsyncFiles, AsyncRuntime, AsyncSandbox, GiB, NotFoundError, SpaceError

CANNOT_RUN = 126
NOT_FOUND = 127


class SpaceSandboxClientOptions(BaseSandboxClientOptions):
    type: Literal["space"] = "space"
    source: str = "python:3.12-slim"
    """An image, a template or a checkpoint."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Those of `sandboxes.create`, such as `policy`. The SDK saves them with a run, so give no `secrets`."""


class SpaceSessionState(SandboxSessionState):
    type: Literal["space"] = "space"
    sandbox_id: str
    settings: SpaceSandboxClientOptions


class SpaceSession(BaseSandboxSession):
    """Its `sandbox` can be checkpointed, forked and rewound."""

    state: SpaceSessionState

    def __init__(self, state: SpaceSessionState, sandbox: AsyncSandbox) -> None:
        self.state = state
        self.sandbox = sandbox

    def _files(self, user: str | User | None) -> AsyncFiles:
        return self.sandbox.fs.user(user.name if isinstance(user, User) else user)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def _shutdown_backend(self) -> None:
        await self.sandbox.remove()

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        words = [str(word) for word in command]
        user = None
        # That is how the SDK names a user, and an image need not have sudo.
        if words[:2] == ["sudo", "-u"] and words[3:4] == ["--"]:
            user, words = words[2], words[4:]
        env = await self.state.manifest.environment.resolve()
        try:
            output = await self.sandbox.run(words, user=user, env=env, timeout=timeout)
        except SpaceError as error:
            if not error.from_guest:
                raise errors.ExecTransportError(command=command, cause=error, message=str(error)) from error
            status = NOT_FOUND if isinstance(error, NotFoundError) else CANNOT_RUN
            return ExecResult(stdout=b"", stderr=error.message.encode(), exit_code=status)
        if output.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        stderr = output.stderr_bytes + b"\n[The output is cut at 64 MiB.]" * output.truncated
        return ExecResult(stdout=output.stdout_bytes, stderr=stderr, exit_code=output.returncode)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        try:
            return io.BytesIO(await self._files(user).read(await self._validate_path_access(path)))
        except SpaceError as error:
            if error.from_guest and isinstance(error, NotFoundError):
                raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        try:
            await self._files(user).write(await self._validate_path_access(path, for_write=True), data.read())
        except SpaceError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def running(self) -> bool:
        return await self.sandbox.state() not in ("removed", "failed")

    async def persist_workspace(self) -> io.IOBase:
        skipped = [f"--exclude=./{path}" for path in self._persist_workspace_skip_relpaths()]
        tar = ["tar", *["--no-wildcards"] * bool(skipped), *skipped, "-cf", "-", "."]
        output = (await self.sandbox.run(tar, max_output=4 * GiB)).check()
        if output.truncated:
            raise errors.WorkspaceArchiveReadError(
                path=self._workspace_root_path(), context={"over": "4 GiB"}
            )
        return io.BytesIO(output.stdout_bytes)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        archive = data.read()
        validate_workspace_tar_for_extraction(archive, protected=set())
        (await self.sandbox.run(["tar", "-xf", "-"], input=archive)).check()


class SpaceSandboxClient(BaseSandboxClient[SpaceSandboxClientOptions | None]):
    """Each session is a fork of a warm template. The sandboxes go when `runtime` is closed, or this process ends."""

    backend_id = "space"
    supports_default_options = True

    def __init__(self, runtime: AsyncRuntime | None = None) -> None:
        self.runtime = runtime or AsyncRuntime()

    async def _start(self, settings: SpaceSandboxClientOptions, manifest: Manifest) -> AsyncSandbox:
        if self._validate_manifest_for_create(manifest).mount_targets():
            raise ValueError("the manifest has a mount, which SPACE cannot make")
        if "secrets" in settings.options:
            raise ValueError("the SDK would save `secrets`, so give the runtime `credentials` instead")
        options: dict[str, Any] = {"wait": "1h"} | settings.options | {"workdir": manifest.root}
        return await self.runtime.sandboxes.create(settings.source, **options)

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SpaceSandboxClientOptions | None = None,
    ) -> SandboxSession:
        settings = options or SpaceSandboxClientOptions()
        manifest = manifest or Manifest()
        sandbox = await self._start(settings, manifest)
        session = uuid.uuid4()
        saved = resolve_snapshot(snapshot, str(session))
        state = SpaceSessionState(
            session_id=session, manifest=manifest, snapshot=saved, sandbox_id=sandbox.id, settings=settings
        )
        return self._wrap_session(SpaceSession(state, sandbox))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        assert isinstance(session.state, SpaceSessionState)
        with suppress(NotFoundError):
            await (await self.runtime.sandboxes.get(session.state.sandbox_id)).remove()
        return session

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Goes on in the same sandbox if that is still there, and otherwise from the SDK's snapshot."""
        assert isinstance(state, SpaceSessionState)
        state.assert_path_grants_rebound()
        try:
            session = SpaceSession(state, await self.runtime.sandboxes.get(state.sandbox_id))
            session._set_start_state_preserved(True)
        except NotFoundError:
            session = SpaceSession(state, await self._start(state.settings, state.manifest))
            state.sandbox_id, state.workspace_root_ready = session.sandbox.id, False
        return self._wrap_session(session)

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SpaceSessionState)
