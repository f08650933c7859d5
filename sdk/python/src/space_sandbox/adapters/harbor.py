"""An environment for Harbor: `harbor run --env space_sandbox.adapters.harbor:SpaceEnvironment`."""

from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.models.task.config import NetworkMode, NetworkPolicy

from .. import AsyncRuntime, AsyncSandbox, MiB, types

# The gateway lets no rule this wide reach a private address.
ANY_HOST = ["*", "0.0.0.0/0"]


def policy_of(network: NetworkPolicy) -> types.Policy:
    hosts = ANY_HOST if network.network_mode == NetworkMode.PUBLIC else network.allowed_hosts
    return {"allow": [{"host": host, "ports": ["*"]} for host in hosts]}


class SpaceEnvironment(BaseEnvironment):
    """Each trial is a fork of a template, which is built once for each task."""

    _runtime: AsyncRuntime | None = None
    sandbox: AsyncSandbox

    @staticmethod
    def type() -> str:
        return "space"

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, cpu_request=True, memory_limit=True, memory_request=True
        )

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    def _validate_definition(self) -> None:
        if (self.environment_dir / "docker-compose.yaml").exists():
            raise ValueError(f"{self.environment_name} has a Compose file, which SPACE cannot run")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        self._runtime = AsyncRuntime()
        image = self.task_env_config.docker_image
        sizes: types.Sizes = {
            "cpus": int(self._effective_cpus) if self._effective_cpus else None,
            "memory": self._effective_memory_mb and self._effective_memory_mb * MiB,
            "disk": self._effective_storage_mb and self._effective_storage_mb * MiB,
        }
        if not (
            image
            and should_use_prebuilt_docker_image(
                self.environment_dir, docker_image=image, force_build=force_build
            )
        ):
            image = f"harbor-{self.environment_id}"
            dockerfile = str(self.environment_dir / "Dockerfile")
            # A build has the network, as in Docker, whatever the trial may reach.
            await self._runtime.templates.build(
                image, dockerfile=dockerfile, resources=sizes, policy=policy_of(NetworkPolicy())
            )
        self.sandbox = await self._runtime.sandboxes.create(
            image,
            resources=sizes,
            env=self._startup_env(),
            policy=policy_of(self.network_policy),
            labels={"harbor-trial": self.session_id},
            wait="1h",
        )
        if workdir := self.task_env_config.workdir:
            await self.sandbox.fs.user("root").mkdir(workdir)
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        runtime, self._runtime = self._runtime, None
        if not runtime:
            return
        try:
            if not delete and hasattr(self, "sandbox"):
                kept = await self.sandbox.checkpoint(label=self.session_id)
                self.logger.info(f"The trial is kept. To look at it: space run -it {kept['id']} -- bash")
        finally:
            await runtime.close()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.set_policy(policy_of(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        output = await self.sandbox.run(
            ["bash", "-c", command],
            workdir=cwd or self.task_env_config.workdir,
            env=self._merge_env(env) or {},
            timeout=timeout_sec or None,
            user=None if user is None else str(user),
        )
        if output.timed_out:
            raise RuntimeError(f"the command timed out after {timeout_sec} s")
        return ExecResult(stdout=output.stdout, stderr=output.stderr, return_code=output.returncode)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.sandbox.fs.user("root").upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.sandbox.fs.user("root").download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)
