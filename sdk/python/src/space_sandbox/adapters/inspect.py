"""The sandbox `space` of Inspect AI: `Task(..., sandbox=("space", "python:3.12-slim"))`."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from .. import AsyncRuntime, AsyncSandbox, SpaceError

NOT_FOUND = 127


class SpaceConfig(BaseModel):
    """What each sample starts from."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    source: str = "python:3.12-slim"
    """An image, a template, a checkpoint, or the path of a Dockerfile."""
    options: dict[str, Any] = {}
    """Those of `sandboxes.create`, such as `policy`, `resources` and `user`. Inspect writes them to its log."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


def parse(config: SandboxEnvironmentConfigType | None) -> SpaceConfig:
    if isinstance(config, str):
        return SpaceConfig(source=config)
    if not isinstance(config, SpaceConfig | None):
        raise TypeError(f"the sandbox `space` takes text or a SpaceConfig, and no {type(config).__name__}")
    return config or SpaceConfig()


@dataclass
class Prepared:
    """What the samples with one configuration share."""

    runtime: AsyncRuntime
    source: str
    samples: set[AsyncSandbox] = field(default_factory=set)


@contextmanager
def as_inspect_wants(path: str) -> Iterator[None]:
    """What the guest refused is the model's mistake, and any other failure is ours."""
    try:
        yield
    except SpaceError as error:
        if not error.from_guest:
            raise SandboxUnavailableError(str(error)) from error
        codes = {"not_found": errno.ENOENT, "permission_denied": errno.EACCES, "storage_full": errno.ENOSPC}
        is_directory = os.strerror(errno.EISDIR).lower() in error.message.lower()
        code = errno.EISDIR if is_directory else codes.get(error.kind, errno.EINVAL)
        raise OSError(code, error.message, path) from error


@sandboxenv(name="space")
class SpaceEnvironment(SandboxEnvironment):
    """Each sample is a fork of one warm template. Its `sandbox` can be checkpointed, forked and rewound."""

    _prepared: ClassVar[dict[SpaceConfig, Prepared]] = {}

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return ["Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SpaceConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        wanted = parse(config)
        runtime = AsyncRuntime()
        source = wanted.source
        try:
            if Path(source).is_file():
                name = "inspect-" + hashlib.sha256(os.fsencode(os.path.abspath(source))).hexdigest()[:16]
                await runtime.templates.build(
                    name, dockerfile=source, policy={"presets": ["package-managers"]}
                )
                source = name
            # The first sandbox boots the template, and shows any mistake before a sample has begun.
            await (await runtime.sandboxes.create(source, **wanted.options)).remove()
        except BaseException:
            await runtime.close()
            raise
        cls._prepared[wanted] = Prepared(runtime, source)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        wanted = parse(config)
        prepared = cls._prepared[wanted]
        options: dict[str, Any] = {"wait": "1h", "labels": {"inspect-task": task_name}} | wanted.options
        sandbox = await prepared.runtime.sandboxes.create(prepared.source, **options)
        prepared.samples.add(sandbox)
        return {"default": cls(sandbox)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            sandbox = environment.as_type(cls).sandbox
            cls._prepared[parse(config)].samples.discard(sandbox)
            await sandbox.remove()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if not (prepared := cls._prepared.pop(parse(config), None)):
            return
        async with prepared.runtime:
            for sandbox in [] if cleanup else prepared.samples:
                kept = await sandbox.checkpoint(label="kept by --no-sandbox-cleanup")
                print(f"A sample is kept. To look at it: space run -it {kept['id']} -- sh")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            with as_inspect_wants(" ".join(cmd[:1])):
                output = await self.sandbox.run(
                    cmd, input=input, workdir=cwd, env=env or {}, user=user, timeout=timeout, max_output=limit
                )
        except PermissionError:
            raise
        except OSError as error:
            return ExecResult(success=False, returncode=NOT_FOUND, stdout="", stderr=str(error.strerror))
        if output.timed_out:
            printed = output.stdout + output.stderr
            raise SandboxTimeoutError(f"the command timed out after {timeout} s", printed, reason="command")
        if output.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, output.stdout + output.stderr
            )
        return ExecResult(output.success, output.returncode, output.stdout, output.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with as_inspect_wants(file):
            await self.sandbox.fs.user(user).write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with as_inspect_wants(file):
            content = await self.sandbox.fs.user(user).read(file, length=limit + 1, limit=limit + 1)
        if len(content) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content
