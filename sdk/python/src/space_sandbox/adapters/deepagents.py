"""A backend for LangChain's deepagents: `create_deep_agent(model, backend=SpaceBackend(sandbox))`."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from .. import InvalidInputError, MiB, Sandbox, SpaceError

TIMED_OUT = 124


def mistake(error: SpaceError) -> str:
    """The word of deepagents for what the model did wrong. Any other failure is raised."""
    if not (error.from_guest or isinstance(error, InvalidInputError)):
        raise error
    if "is a directory" in error.message.lower():
        return "is_directory"
    words = {"not_found": "file_not_found", "permission_denied": "permission_denied"}
    return words.get(error.kind, error.message)


class SpaceBackend(BaseSandbox):
    """The tools of deepagents need `python3` in the sandbox, which stays the caller's to close."""

    def __init__(self, sandbox: Sandbox, *, timeout: int = 30 * 60, max_output: int = 8 * MiB) -> None:
        self.sandbox = sandbox
        self._timeout = timeout
        self._max_output = max_output

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """A `timeout` of zero is none."""
        seconds = self._timeout if timeout is None else timeout
        ran = self.sandbox.shell(
            f"exec 2>&1; {command}", timeout=seconds or None, max_output=self._max_output
        )
        if ran.timed_out:
            return ExecuteResponse(
                f"{ran.stdout}\nThe command timed out after {seconds} s.", TIMED_OUT, ran.truncated
            )
        # A mistake of syntax is reported before the first word is run.
        return ExecuteResponse(ran.stdout + ran.stderr, ran.returncode, ran.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, "invalid_path")
        try:
            self.sandbox.fs.write(path, content)
        except SpaceError as error:
            return FileUploadResponse(path, mistake(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self.sandbox.fs.read(path))
        except SpaceError as error:
            return FileDownloadResponse(path, error=mistake(error))
