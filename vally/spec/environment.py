"""The types that describe an agent's environment."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from vally.support.durations import Duration, parse_duration


class Section(Struct, frozen=True, omit_defaults=True):
    """The base class of spec sections. The fields define the keys, the validation and the schema."""


class FileCopy(Section, frozen=True, kw_only=True):
    """A file or directory to copy from `src` to `dest`, or a file to create there with the text `content`."""

    src: str | None = None
    dest: str
    dest_root: Literal["workdir", "assets"] = "workdir"
    content: str | None = None

    def __post_init__(self) -> None:
        if self.src is None and self.content is None:
            raise ValueError("it has no source. Give it `src`, a path, or `content`, the file's text.")
        if self.src is not None and self.content is not None:
            raise ValueError("it has both `src` and `content`. Keep one of the two.")

    def get_source(self, spec_directory: Path) -> Path | bytes:
        """Return the path of `src`, or else `content` as UTF-8."""
        return (self.content or "").encode() if self.src is None else spec_directory / self.src


def list_sources(files: Iterable[FileCopy]) -> list[str]:
    """Return the `src` of each of `files` that has one."""
    return [file.src for file in files if file.src is not None]


class Worktree(Section, frozen=True, forbid_unknown_fields=True, tag_field="type", tag="worktree"):
    """A checkout of `ref` from the local Git repository `source`."""

    source: str
    ref: str
    timeout: Duration = "5m"

    @property
    def local_path(self) -> str:
        """The path of the repository."""
        return self.source


class Clone(Section, frozen=True, forbid_unknown_fields=True, tag_field="type", tag="clone"):
    """A clone of the Git repository at `url`."""

    url: str
    ref: str | None = None
    shallow: bool | int = False
    sparse: list[str] = []
    timeout: Duration = "5m"

    @property
    def local_path(self) -> str | None:
        """The path of the repository, or None if `url` is not a `file://` URL."""
        if not self.url.startswith("file://"):
            return None
        from urllib.parse import unquote

        # As in Git, the host name is ignored.
        return unquote("/" + self.url.removeprefix("file://").partition("/")[2])


class McpServer(Section, frozen=True):
    """An MCP server that is available to the agent."""

    type: Literal["stdio", "http", "sse"]
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    timeout: Duration | int | None = None

    @property
    def timeout_seconds(self) -> float | None:
        """The timeout in seconds. A `timeout` without a unit is in milliseconds."""
        timeout = self.timeout
        return (parse_duration(timeout) if isinstance(timeout, str) else (timeout or 0) / 1000) or None

    def get_working_directory(self, workspace: Path) -> Path:
        """Return the server's working directory, which defaults to `workspace`.

        A relative `cwd` is resolved against the current directory, not the agent's.
        """
        return Path(self.cwd).absolute() if self.cwd else workspace


class Environment(Section, frozen=True):
    """The files, skills, commands, variables and servers of an agent's workspace.

    Paths are relative to the eval file's directory. `skills`, even if empty, overrides `--skill-dir`.
    """

    git: Worktree | Clone | None = None
    files: list[FileCopy] = []
    skills: list[str] | None = None
    commands: list[str] = []
    command_timeout: Duration | None = field(default=None, name="commandTimeout")
    env: dict[str, str] = {}
    mcp_servers: dict[str, McpServer] = field(default_factory=dict, name="mcpServers")
    #: The names of variables whose values are secrets. A resolved stimulus also inherits the names from its
    #: eval.
    secrets: list[str] = []


#: Stimuli share this instance, so its lists must not be modified.
EMPTY_ENVIRONMENT = Environment()


class GradingEnvironment(Section, frozen=True, forbid_unknown_fields=True):
    """Files that are copied into a temporary copy of the workspace, which only graders can access."""

    files: list[FileCopy] = []
