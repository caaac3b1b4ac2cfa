"""Creation, copying and removal of directories. No function writes through a symlink."""

import os
import shutil
import stat
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.lowlevel import RunVar, checkpoint

from transports import process, reaper
from transports.errors import Failure
from vally.workspaces.outputs import get_retention_marker

_REMOVE_TIMEOUT_SECONDS = 300
_CHUNK_BYTES = 2**20
_SMALL_TREE_ENTRY_COUNT = 64
_SMALL_TREE_BYTES = 16 * 2**20
_INLINE_TREE_BYTES = 2**20
_IS_IN_THREAD = ContextVar("is_in_thread", default=False)
_TREE_LIMITER = RunVar[anyio.CapacityLimiter]("tree_limiter")

#: Returns the relative path and `lstat` result of the entries to copy from a directory, parents first.
ListEntries = Callable[[Path], Iterable[tuple[str, os.stat_result]]]


class CopyOperation(NamedTuple):
    """A file, or the content of a directory, to copy to `dest` under `root`."""

    #: A path, or the content of a file.
    source: Path | bytes
    root: Path
    dest: str


@contextmanager
def convert_errors_to_failure(context: str) -> Iterator[None]:
    """Convert an `OSError` or `ValueError` into a `Failure` whose message starts with `context`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise Failure(f"{context}: {error}") from error


async def run_tree_operation[*Args, T](
    trees: Iterable[Path], operation: Callable[[*Args], T], *args: *Args
) -> T:
    """Call `operation`, which makes system calls for each file in `trees`, in a thread unless they are small.

    Threads pass the GIL on at each system call, which costs more than the call. Therefore only one of these
    threads runs at a time.
    """
    names = _list_small_trees(trees, _INLINE_TREE_BYTES)
    # The listing of a fixture waits for git to search the history of a repository, which may be elsewhere.
    if names is not None and ".git" not in map(os.path.basename, names):
        await checkpoint()
        return operation(*args)
    if (limiter := _TREE_LIMITER.get(None)) is None:
        _TREE_LIMITER.set(limiter := anyio.CapacityLimiter(1))

    def run_in_thread() -> T:
        _IS_IN_THREAD.set(True)
        return operation(*args)

    return await anyio.to_thread.run_sync(run_in_thread, limiter=limiter)


def raise_if_cancelled() -> None:
    """Stop an operation that `run_tree_operation` runs in a thread, if its task was cancelled."""
    if _IS_IN_THREAD.get():
        anyio.from_thread.check_cancelled()


def _list_small_trees(paths: Iterable[Path], max_bytes: int) -> list[str] | None:
    """Return the entry names at `paths`, or None if the entries are unreadable, many or over `max_bytes`."""
    all_entries = chain.from_iterable(
        walk_tree(path) if path.is_dir() else [(path.name, path.stat())] for path in paths
    )
    try:
        entries = list(islice(all_entries, _SMALL_TREE_ENTRY_COUNT + 1))
    except OSError, ValueError:
        return None
    if len(entries) > _SMALL_TREE_ENTRY_COUNT or sum(status.st_size for _, status in entries) > max_bytes:
        return None
    return [name for name, _ in entries]


def is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` has no entries."""
    with os.scandir(directory) as entries:
        return next(entries, None) is None


def resolve_path_under_root(root: Path, name: str) -> Path:
    """Resolve the untrusted `name` from a saved patch, or raise `Failure` if it is outside `root`."""
    if not (path := Path(os.path.realpath(root / name))).is_relative_to(root):
        raise Failure(f"the saved patch names {name!r}, which is outside the workspace")
    return path


def walk_tree(root: Path, skip: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative path and `lstat` result of each entry under `root`, parents first.

    Symlinks and directories named `skip` are yielded, but not entered.
    """
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                yield prefix + entry.name, status
                if stat.S_ISDIR(status.st_mode) and entry.name != skip:
                    pending.append(f"{prefix}{entry.name}/")


def build_removal_command(path: Path) -> list[str]:
    """Return a command that removes `path`.

    Unlike `shutil.rmtree`, it handles any depth and read-only directories.
    """
    script = 'command -p rm -rf -- "$1" || { command -p chmod -R u+rwX "$1"; command -p rm -rf -- "$1"; }'
    return [*process.build_shell_argv(script), "sh", str(path)]


async def remove_tree(path: Path) -> None:
    """Remove `path` on a best-effort basis, even if the task is cancelled."""
    # Most private directories were never created, and many workspaces are empty.
    with suppress(OSError):
        with suppress(FileNotFoundError):
            path.rmdir()
        return
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            return
        # Removing a few files is faster than starting a process, but many would block the event loop.
        if _list_small_trees([path], _SMALL_TREE_BYTES) is not None:
            shutil.rmtree(path)
            return
    with anyio.CancelScope(shield=True), suppress(Failure):
        await process.run_process(build_removal_command(path), timeout=_REMOVE_TIMEOUT_SECONDS, limit=2**12)


@asynccontextmanager
async def create_temporary_directory(parent: Path | None = None) -> AsyncIterator[Path]:
    """Yield a private temporary directory, which is removed on exit or if this process is killed."""
    with convert_errors_to_failure("could not make a temporary directory"):
        path = Path(tempfile.mkdtemp(prefix="vally-", dir=parent)).resolve()
    with reaper.register_cleanup(build_removal_command(path)):
        try:
            yield path
        finally:
            await remove_tree(path)


async def reset_retained_workspace(path: Path, inputs: Iterable[Path]) -> None:
    """Mark `path` as a retained workspace and remove its previous content.

    Raises:
        Failure: `path` contains one of `inputs`, the current directory or the home directory.
    """
    for protected_path in (*inputs, Path.cwd(), Path.home()):
        if protected_path.resolve().is_relative_to(path):
            raise Failure(
                f"the workspace {path} contains {protected_path}, so it cannot be emptied. "
                "Change --workspace."
            )
    with convert_errors_to_failure(f"could not create the workspace {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        get_retention_marker(path).touch()
    await remove_tree(path)


async def copy_paths(copies: Sequence[CopyOperation], list_entries: ListEntries = walk_tree) -> None:
    """Perform `copies` in order. A later copy overwrites the files of a previous copy.

    Symlinks are copied as symlinks. FIFOs, sockets and devices are skipped.
    """
    if copies:
        sources = [copy.source for copy in copies if isinstance(copy.source, Path)]
        await run_tree_operation(sources, _copy_all_paths, copies, list_entries)


def _copy_all_paths(copies: Sequence[CopyOperation], list_entries: ListEntries) -> None:
    for source, root, dest in copies:
        if isinstance(source, bytes):
            with convert_errors_to_failure(f"could not write {dest}"):
                _write_content(source, root, dest)
        else:
            with convert_errors_to_failure(f"could not copy {source} to {dest}"):
                _copy_path(source.resolve(strict=True), root, dest, list_entries)


def _resolve_target(root: Path, dest: str) -> Path:
    target = Path(os.path.normpath(root / dest))
    if not target.is_relative_to(root):
        raise ValueError("the destination is outside its directory. Use a relative path without `..`.")
    return target


def _write_content(content: bytes, root: Path, dest: str) -> None:
    if (target := _resolve_target(root, dest)) == root:
        raise ValueError("the destination is a directory. Name a file.")
    _ensure_directories(root, target.parent)
    with suppress(FileNotFoundError):
        _remove_entry(str(target))
    with target.open("xb") as file:
        file.write(content)


def _copy_path(source: Path, root: Path, dest: str, list_entries: ListEntries) -> None:
    target = _resolve_target(root, dest)
    status = source.stat()
    is_directory = stat.S_ISDIR(status.st_mode)
    if not is_directory and (target == root or dest.endswith("/")):
        target /= source.name
    _ensure_directories(root, target if is_directory else target.parent)
    if not is_directory:
        _copy_entry(str(source), str(target), status)
        return
    # Listed first, because the source may contain the target.
    for name, status in list(list_entries(source)):
        raise_if_cancelled()
        _copy_entry(f"{source}/{name}", f"{target}/{name}", status)


def _ensure_directories(root: Path, path: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    directory = root
    for segment in path.relative_to(root).parts:
        _ensure_directory(directory := directory / segment)


def _remove_entry(path: str) -> None:
    (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


def _ensure_directory(path: str | Path) -> None:
    try:
        os.mkdir(path)
    except FileExistsError:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            os.mkdir(path)


def _copy_entry(source: str, target: str, status: os.stat_result) -> None:
    try:
        if stat.S_ISREG(status.st_mode):
            _copy_file(source, target, status)
        elif stat.S_ISDIR(status.st_mode):
            _ensure_directory(target)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
    except FileExistsError:
        _remove_entry(target)
        _copy_entry(source, target, status)


def _copy_file(source: str, target: str, status: os.stat_result) -> None:
    # Raw descriptors are used because `shutil.copy2` makes three times as many system calls for each file.
    target_descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o777)
    try:
        source_descriptor = os.open(source, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            offset = 0
            while offset < status.st_size and (
                data := os.pread(source_descriptor, min(status.st_size, _CHUNK_BYTES), offset)
            ):
                offset += os.write(target_descriptor, data)
        finally:
            os.close(source_descriptor)
        os.utime(target_descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
    finally:
        os.close(target_descriptor)
