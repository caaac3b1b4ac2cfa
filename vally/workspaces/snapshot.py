"""Snapshots of the content of a workspace."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from transports.errors import Failure
from vally.workspaces import filesystem
from vally.workspaces.object_store import GitObjectStore

#: The content of a larger file is not stored.
MAX_FILE_BYTES = 16 * 2**20
#: The limit on new content. It applies separately to the files in a diff and to ignored files.
MAX_TOTAL_BYTES = 64 * 2**20
MAX_ENTRY_COUNT = 500_000
#: The key in `repositories` for a worktree's git directory, which is in its source repository.
WORKTREE_KEY = "worktree"


class FileStatus(NamedTuple):
    """The `lstat` fields that are compared to detect a change to a file."""

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def from_stat(cls, status: os.stat_result) -> FileStatus:
        """Create an instance from an `lstat` result."""
        return cls(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    @property
    def git_mode(self) -> str:
        """The file's mode in a git tree."""
        return "120000" if stat.S_ISLNK(self.mode) else "100755" if self.mode & stat.S_IXUSR else "100644"


#: The entries of a `.git` by relative path. The empty path is the `.git` itself.
RepositoryListing = dict[str, FileStatus]


class WorkspaceSnapshot(Struct):
    """The entries of a workspace at one moment, and the blob ids of its files."""

    taken_at_ns: int = field(default_factory=time.time_ns)
    #: Regular files and symlinks.
    files: dict[str, FileStatus] = {}
    #: The id in the store of each file that is within the limits.
    blobs: dict[str, str] = {}
    ignored: set[str] = set()
    #: The content of each `.gitignore` that applies, by path.
    ignore_rules: dict[str, bytes] = {}
    directories: dict[str, int] = {}
    #: FIFOs, sockets and devices.
    special_files: set[str] = set()
    repositories: dict[str, RepositoryListing] = {}

    def is_changed(self, name: str, other: WorkspaceSnapshot) -> bool:
        """Return whether the file `name` differs between this snapshot and `other`."""
        file, other_file = self.files.get(name), other.files.get(name)
        if file and other_file and name in self.blobs and name in other.blobs:
            return (file.mode, self.blobs[name]) != (other_file.mode, other.blobs[name])
        return file != other_file

    @property
    def is_empty(self) -> bool:
        """Whether the workspace has no entries."""
        return not (self.files or self.directories or self.special_files or self.repositories)

    def is_content_missing(self, name: str) -> bool:
        """Return whether the file `name` exists, but its content was not stored."""
        return name in self.files and name not in self.blobs

    def is_tracked(self, name: str) -> bool:
        """Return whether the file `name` exists and is not ignored."""
        return name in self.files and name not in self.ignored

    def list_empty_directories(self) -> list[str]:
        """Return the sorted paths of the empty directories."""
        parents = {name.rpartition("/")[0] for name in (*self.files, *self.directories, *self.repositories)}
        return sorted(self.directories.keys() - parents)

    def compute_digest(self, changed_paths: Iterable[str]) -> str:
        """Hash the files that are not ignored, and the files in `changed_paths`.

        Other ignored files are omitted, because setup may generate them nondeterministically.
        """
        names = sorted((self.files.keys() - self.ignored) | (self.files.keys() & changed_paths))
        lines = (f"{name}\0{self.blobs.get(name) or self.files[name].size}\0" for name in names)
        return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()


async def take_snapshot(
    store: GitObjectStore,
    root: Path,
    previous: WorkspaceSnapshot | None,
    worktree_git_directory: Path | None,
    run_directories: Sequence[str],
    *,
    reload_ignore_rules: bool = False,
) -> WorkspaceSnapshot:
    """Take a snapshot of `root`, reading only the files that may differ from `previous`.

    The ignore rules come from `previous`, so that the agent cannot hide a file, unless `reload_ignore_rules`
    is true.
    """
    if root.is_symlink():
        raise Failure("the workspace was replaced by a link")
    rules = previous.ignore_rules if previous else {}
    if filesystem.is_empty_directory(root):
        return WorkspaceSnapshot(ignore_rules=rules)
    current = await filesystem.run_tree_operation(
        [root, *filter(None, [worktree_git_directory])],
        _scan_workspace,
        root,
        worktree_git_directory,
        run_directories,
    )
    if previous is None or reload_ignore_rules:
        rules = {
            name: (root / name).read_bytes()
            for name, file in current.files.items()
            if name.rpartition("/")[2] == ".gitignore"
            and stat.S_ISREG(file.mode)
            and file.size <= MAX_FILE_BYTES
        }
    current.ignore_rules = rules
    # As in git, a file that is already tracked remains tracked.
    untracked = (
        [name for name in current.files if not (previous and previous.is_tracked(name))] if rules else []
    )
    current.ignored = await store.find_ignored_paths(rules, untracked)
    unread_paths = _reuse_blobs(current, previous) if previous else list(current.files)
    visible_paths = [name for name in unread_paths if name not in current.ignored]
    paths_to_store = _select_files_within_limits(
        current, visible_paths, MAX_TOTAL_BYTES if previous else float("inf")
    )
    paths_to_store += _select_files_within_limits(
        current, current.ignored.intersection(unread_paths), MAX_TOTAL_BYTES
    )
    links = {name for name in paths_to_store if stat.S_ISLNK(current.files[name].mode)}
    current.blobs |= await store.add_blobs(
        root, [name for name in paths_to_store if name not in links], list(links)
    )
    return current


def _scan_workspace(
    root: Path, worktree_git_directory: Path | None, run_directories: Sequence[str]
) -> WorkspaceSnapshot:
    snapshot = WorkspaceSnapshot(
        repositories={WORKTREE_KEY: _list_repository(worktree_git_directory)}
        if worktree_git_directory
        else {}
    )
    excluded_prefixes = tuple(f"{name}/" for name in run_directories)
    for index, (name, status) in enumerate(filesystem.walk_tree(root, skip=".git")):
        if index == MAX_ENTRY_COUNT:
            raise Failure(
                f"the workspace has over {MAX_ENTRY_COUNT:,} files and directories, too many for a diff"
            )
        if name.startswith(excluded_prefixes):
            continue
        mode = status.st_mode
        if name == ".git" or name.endswith("/.git"):
            snapshot.repositories[name] = _list_repository(root / name)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            snapshot.files[name] = FileStatus.from_stat(status)
        elif stat.S_ISDIR(mode):
            snapshot.directories[name] = mode
        else:
            snapshot.special_files.add(name)
    return snapshot


def _list_repository(repository: Path) -> RepositoryListing:
    listing: RepositoryListing = {}
    with suppress(FileNotFoundError):
        status = repository.lstat()
        entries = (
            islice(filesystem.walk_tree(repository), MAX_ENTRY_COUNT) if stat.S_ISDIR(status.st_mode) else ()
        )
        for name, entry_status in (("", status), *entries):
            if stat.S_ISDIR(entry_status.st_mode):
                listing[name] = FileStatus(entry_status.st_mode, 0, 0, 0, 0)
            elif name.startswith("objects/"):
                # Objects are content-addressed. Their timestamps change when git rewrites or links them.
                listing[name] = FileStatus(entry_status.st_mode, entry_status.st_size, 0, 0, 0)
            else:
                listing[name] = FileStatus.from_stat(entry_status)
    return listing


def _reuse_blobs(current: WorkspaceSnapshot, previous: WorkspaceSnapshot) -> list[str]:
    """Copy the blob ids of unchanged files from `previous`, and return the paths that must be read."""
    unread_paths = []
    for name, file in current.files.items():
        if file != previous.files.get(name):
            unread_paths.append(name)
        elif name in previous.blobs:
            # Timestamps have limited resolution, so a write just after the snapshot may not change them.
            resolution_ns = 20_000_000 if file.mtime_ns % 10**9 else 2 * 10**9
            if file.mtime_ns > previous.taken_at_ns - resolution_ns:
                unread_paths.append(name)
            current.blobs[name] = previous.blobs[name]
    return unread_paths


def _select_files_within_limits(
    snapshot: WorkspaceSnapshot, names: Iterable[str], remaining_bytes: float
) -> list[str]:
    """Return the paths in `names` whose total size is within `remaining_bytes`, smallest first.

    A file larger than `MAX_FILE_BYTES` is excluded.
    """
    selected = []
    for size, name in sorted((snapshot.files[name].size, name) for name in names):
        if size > MAX_FILE_BYTES or (remaining_bytes := remaining_bytes - size) < 0:
            break
        selected.append(name)
    return selected
