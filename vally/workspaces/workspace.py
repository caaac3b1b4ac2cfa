"""The lifecycle of the directory in which an agent works, from setup to removal."""

import itertools
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from subprocess import PIPE

import anyio
from anyio.abc import Process

from transports.errors import Failure
from transports.process import MAX_OUTPUT_BYTES, ProcessResult
from vally.spec.environment import Environment
from vally.support.secrets import Secrets
from vally.workspaces import filesystem, git
from vally.workspaces.backend import Backend, ContainerOptions, Launch
from vally.workspaces.diffs import ChangeTracker, WorkspaceDiff
from vally.workspaces.manifest import PatchManifest
from vally.workspaces.object_store import GitObjectStore
from vally.workspaces.setup import ASSETS_VARIABLE, WorkspaceBuilder, list_source_paths


class Workspace:
    """One trial's directory, and the interface that starts the agent's processes in it."""

    def __init__(
        self, manager: WorkspaceManager, builder: WorkspaceBuilder, hidden_paths: Sequence[Path]
    ) -> None:
        self.path = builder.path
        self.backend = manager.backend
        self.container_options = ContainerOptions()
        self.assets = builder.assets
        #: The skills' directories. The environment's skills are inside the workspace, and other skills are
        #: outside it.
        self.skills = builder.skills
        #: The environment's `env`, with placeholders resolved. `spawn` and `run` add it automatically.
        self.env = builder.env
        self._manager = manager
        self._private_directory = builder.private_directory
        self._hidden_paths = hidden_paths
        self._readable_paths = builder.readable_paths
        # Each workspace has its own objects, which are removed with it.
        self._store = GitObjectStore(manager.diff_repository, builder.private_directory / "objects")
        self._tracker = ChangeTracker(self._store, self.path, manager.secrets, builder.worktree_git_directory)

    @cached_property
    def home(self) -> Path:
        """The agent's temporary home directory, which is outside the workspace."""
        for name in ("home", "tmp"):
            (self._private_directory / name).mkdir(parents=True, exist_ok=True)
        return self._private_directory / "home"

    @property
    def excluded_variables(self) -> frozenset[str]:
        """The environment variables that the agent does not inherit."""
        return self._manager.excluded_variables | self.container_options.excluded_variables

    async def compute_diff(self) -> WorkspaceDiff:
        """Return the changes since setup, or raise `Failure` if they cannot be determined."""
        return await self._tracker.compute_diff()

    async def compute_turn_diff(self) -> WorkspaceDiff:
        """Return the changes since the previous call, or since setup."""
        return await self._tracker.compute_turn_diff()

    async def apply_patch(self, patch: bytes) -> None:
        """Apply `patch` atomically, or raise `Failure`."""
        await self._store.apply_patch(patch, self.path)

    async def enable_sandbox(self) -> None:
        """Run later processes in the sandbox, unless the user selected a backend."""
        self.backend = await self.backend.get_confined_backend()

    def spawn(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdin: int = PIPE,
        endpoints: Sequence[str] = (),
        expose: Sequence[Path] = (),
    ) -> AbstractAsyncContextManager[Process]:
        """Start one of the agent's processes in the backend.

        Args:
            argv: The program and its arguments.
            env: Variables to add to the workspace's `env`.
            cwd: The working directory, relative to the workspace.
            stdin: `subprocess.PIPE`, or a file descriptor.
            endpoints: The URLs that a sandboxed process may connect to.
            expose: Additional paths that a sandboxed process may read.

        Returns:
            A context manager that yields the process, and terminates it and its descendants on exit.

        Raises:
            Failure: The process could not be started.
        """
        return self.backend.spawn(self.build_launch(argv, env, cwd, endpoints, expose), stdin)

    async def run(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdin: bytes = b"",
        timeout: float | None = None,
        limit: int = MAX_OUTPUT_BYTES,
        owner: AsyncExitStack | None = None,
        endpoints: Sequence[str] = (),
        expose: Sequence[Path] = (),
    ) -> ProcessResult:
        """Run one of the agent's processes to completion.

        Args:
            argv: The program and its arguments.
            env: Variables to add to the workspace's `env`.
            cwd: The working directory, relative to the workspace.
            stdin: The process's standard input.
            timeout: The number of seconds after which the process is terminated.
            limit: The maximum number of bytes to retain of each output stream.
            owner: If given, background processes keep running until this stack closes.
            endpoints: The URLs that a sandboxed process may connect to.
            expose: Additional paths that a sandboxed process may read.

        Returns:
            The exit code and the output. The exit code is `None` after a timeout.

        Raises:
            Failure: The process could not be started.
        """
        launch = self.build_launch(argv, env, cwd, endpoints, expose)
        return await self.backend.run(launch, stdin=stdin, timeout=timeout, limit=limit, owner=owner)

    def build_launch(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        endpoints: Sequence[str] = (),
        expose: Sequence[Path] = (),
    ) -> Launch:
        """Build the `Launch` that describes one of the agent's processes to the backend."""
        return Launch(
            "agent",
            argv,
            self.path / (cwd or ""),
            self.path,
            {**self.env, **(env or {})},
            self.excluded_variables | {ASSETS_VARIABLE},
            self._private_directory,
            [*self._readable_paths, *map(Path, expose)],
            [*self._hidden_paths, *self.container_options.hidden_paths],
            [*endpoints, *self.container_options.endpoints],
            self.container_options,
        )


class WorkspaceManager:
    """The workspaces of one run, which share a temporary directory."""

    def __init__(self, backend: Backend, temporary_directory: Path, secrets: Secrets) -> None:
        self.backend = backend
        self.secrets = secrets
        self.excluded_variables: frozenset[str] = frozenset()
        self.locks: defaultdict[Path, anyio.Lock] = defaultdict(anyio.Lock)
        self.diff_repository = temporary_directory / "repository"
        self._temporary_directory = temporary_directory
        self._counter = itertools.count()

    @cached_property
    def current_directory_workspace(self) -> Workspace:
        """The current directory as a workspace, for in-process agents that use no files."""
        return Workspace(self, WorkspaceBuilder(Path.cwd(), self._temporary_directory / "here.private"), [])

    def exclude_variables(self, names: Iterable[str]) -> None:
        """Exclude the variables `names` from the environment of every agent."""
        self.excluded_variables |= set(names)

    @asynccontextmanager
    async def prepare_workspace(
        self,
        environment: Environment,
        spec_dir: Path,
        *,
        skills: Sequence[Path] = (),
        retained_path: Path | None = None,
        in_place: bool = False,
        track_diff: bool = True,
        hidden_paths: Sequence[Path] = (),
        excluded_paths: AbstractSet[str] | None = frozenset(),
        check_history: bool = True,
    ) -> AsyncIterator[Workspace]:
        """Set up a workspace and yield it. Unless `retained_path` is given, it is removed on exit.

        Args:
            environment: The repository, files, skills and commands that populate the workspace.
            spec_dir: The base of the relative paths in `environment`.
            skills: The skills to use unless `environment` lists its own.
            retained_path: The location of the workspace. It is emptied first.
            in_place: If true, `retained_path` is used unchanged.
            track_diff: Whether to take the baseline snapshot that a diff requires.
            hidden_paths: The grading files and the run directory. They are invisible to a confined agent,
                and never in a diff.
            excluded_paths: See `WorkspaceBuilder.copy_fixtures`.
            check_history: See `list_fixture_files`.

        Raises:
            Failure: A setup step failed.
        """
        index = next(self._counter)
        path = retained_path.resolve() if retained_path else self._temporary_directory / str(index)
        private_directory = self._temporary_directory / f"{index}.private"
        builder, run_directories = (
            WorkspaceBuilder(path, private_directory, check_history=check_history),
            list[str](),
        )
        async with AsyncExitStack() as stack:
            stack.push_async_callback(filesystem.remove_tree, private_directory)
            if not retained_path:
                stack.push_async_callback(filesystem.remove_tree, path)
            with filesystem.convert_errors_to_failure("could not set up the workspace"):
                if in_place:
                    run_directories = await _validate_in_place_workspace(path, hidden_paths, track_diff)
                    await builder.copy_fixtures(Environment(), spec_dir, skills, excluded_paths)
                    builder.resolve_env(environment.env)
                else:
                    if retained_path:
                        await filesystem.reset_retained_workspace(
                            path,
                            [spec_dir, *hidden_paths, *skills, *list_source_paths(environment, spec_dir)],
                        )
                    path.mkdir(parents=True)
                    if environment.git:
                        await builder.check_out_repository(
                            environment.git, spec_dir, self.locks, None if retained_path else stack
                        )
                    await builder.copy_fixtures(environment, spec_dir, skills, excluded_paths)
                    builder.resolve_env(environment.env)
                    await builder.run_commands(self.backend, environment, stack)
            workspace = Workspace(self, builder, [spec_dir, *hidden_paths])
            if track_diff:
                exclusions = [
                    os.path.relpath(name, spec_dir.resolve()) for name in builder.applied_exclusions
                ]
                await workspace._tracker.take_baseline_snapshot(
                    run_directories, sorted(exclusions), is_rebuildable=not in_place
                )
            yield workspace

    @asynccontextmanager
    async def rebuild_workspace(
        self, environment: Environment, spec_dir: Path, patch: bytes, *, skills: Sequence[Path] = ()
    ) -> AsyncIterator[Workspace]:
        """Yield a trial's final workspace, rebuilt from `patch`. Raise `Failure` if it would differ."""
        manifest = PatchManifest.from_patch(patch)
        manifest.require_complete_patch()
        if manifest.is_version_1:
            workspace_context = self.prepare_workspace(
                environment, spec_dir, skills=skills, excluded_paths=None
            )
        else:
            # `skills` were outside the workspace, so they need not exist any more.
            excluded_paths = {os.path.normpath(spec_dir.resolve() / name) for name in manifest.excluded_paths}
            # The manifest lists each excluded `.git`, so a later commit of the spec changes nothing.
            workspace_context = self.prepare_workspace(
                environment, spec_dir, excluded_paths=excluded_paths, check_history=False
            )
        async with workspace_context as workspace:
            await workspace._tracker.restore_workspace(patch, manifest)
            yield workspace


async def _validate_in_place_workspace(
    path: Path, hidden_paths: Sequence[Path], track_diff: bool
) -> list[str]:
    """Validate the in-place workspace `path`, and return the directories in it that vally writes."""
    if not path.is_dir():
        raise Failure(f"--in-place: {path} is not a directory. Name one with --workspace.")
    run_directories = [
        str(hidden_path.relative_to(path))
        for hidden_path in map(Path.resolve, hidden_paths)
        if path in hidden_path.parents
    ]
    if track_diff:
        await git.require_clean_tree(path, run_directories)
    return run_directories


@asynccontextmanager
async def open_workspace_manager(
    backend: Backend, secrets: Secrets | None = None
) -> AsyncIterator[WorkspaceManager]:
    """Yield the workspace manager of a run. `secrets` are excluded from binary patches.

    Raises:
        UserError: `backend` cannot run processes.
    """
    await backend.check()
    async with filesystem.create_temporary_directory() as temporary_directory:
        try:
            yield WorkspaceManager(backend, temporary_directory, secrets or Secrets())
        finally:
            with anyio.move_on_after(60, shield=True):
                await backend.close()
