"""Verifies that a retained or in-place workspace is unchanged since its agent finished.

Graders, later runs and the user can all change such a directory after the trial.
"""

import hashlib
import os
import stat
from collections.abc import Collection, Iterable
from pathlib import Path

import anyio
from msgspec import Struct

from transports.errors import Failure
from vally.engine.storage.manifest import MANIFEST_FILE
from vally.engine.storage.reading import is_run_directory
from vally.workspaces import filesystem
from vally.workspaces.fixture_files import normalize_paths
from vally.workspaces.manifest import PatchManifest
from vally.workspaces.object_store import GitObjectStore
from vally.workspaces.snapshot import take_snapshot

#: The file in the directory of a trial's patch that holds the trial's `WorkspaceDigest`.
DIGEST_FILE = "workspace-digest.json"


class WorkspaceDigest(Struct, rename="camel"):
    """The hash of a workspace at the time that its agent finished."""

    #: Unlike the digest in a patch, it also covers ignored files, permissions and `.git`.
    sha256: str
    #: The paths excluded from the hash, relative to the workspace.
    excluded_paths: list[str]
    #: If true, the initial content came from no spec, so the workspace cannot be rebuilt.
    is_in_place: bool


async def compute_digest(workspace: Path, spec_path: Path, *, is_in_place: bool) -> WorkspaceDigest:
    """Return the digest of `workspace`. Its `sha256` is empty if a file cannot be read."""
    # An in-place directory can hold the spec, which is edited before a regrade, and this run's output.
    paths = map(Path, normalize_paths([str(spec_path), "/dev/stdout", "/dev/stderr"]) if is_in_place else ())
    excluded_paths = sorted(str(path.relative_to(workspace)) for path in paths if workspace in path.parents)
    sha256 = await anyio.to_thread.run_sync(_hash_directory, workspace, excluded_paths)
    return WorkspaceDigest(sha256, excluded_paths, is_in_place)


async def has_matching_digest(workspace: Path, digest: WorkspaceDigest) -> bool:
    """Return whether the content of `workspace` still has the hash in `digest`."""
    sha256 = await anyio.to_thread.run_sync(_hash_directory, workspace, digest.excluded_paths)
    return bool(sha256) and sha256 == digest.sha256


async def has_matching_patch(workspace: Path, patch: bytes) -> bool:
    """Return whether the files and empty directories of `workspace` match the entries in `patch`."""
    try:
        manifest = PatchManifest.from_patch(patch)
        async with filesystem.create_temporary_directory() as scratch_directory:
            snapshot = await take_snapshot(
                GitObjectStore(scratch_directory / "repository", scratch_directory / "objects"),
                workspace,
                None,
                None,
                (),
            )
    except Failure, OSError:
        return False
    # Every file counts, because an ignored one that the patch does not cover may be a grader's.
    has_same_files = snapshot.compute_digest(snapshot.files) == manifest.digest
    return has_same_files and snapshot.list_empty_directories() == manifest.empty_folders


def _hash_directory(root: Path, excluded_paths: Collection[str]) -> str:
    """Return the SHA-256 of the names, modes and content below `root`, or "" if a file is unreadable."""
    digest = hashlib.sha256()
    try:
        modes = {name: status.st_mode for name, status in filesystem.walk_tree(root)}
        run_prefixes = _find_run_prefixes(root, modes)
        for name, mode in sorted(modes.items()):
            if name not in excluded_paths and not f"{name}/".startswith(run_prefixes):
                digest.update(os.fsencode(f"{name}\0{mode}\0{_hash_content(root / name, mode)}\0"))
    except OSError:
        return ""
    return digest.hexdigest()


def _find_run_prefixes(root: Path, names: Iterable[str]) -> tuple[str, ...]:
    """Return the path prefix of each run directory below `root`.

    Run directories are excluded from the digest, because grading modifies them.
    """
    prefixes = (name.removesuffix(MANIFEST_FILE) for name in names if name.endswith(f"/{MANIFEST_FILE}"))
    return tuple(prefix for prefix in prefixes if is_run_directory(root / prefix))


def _hash_content(path: Path, mode: int) -> str:
    if stat.S_ISREG(mode):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return os.readlink(path) if stat.S_ISLNK(mode) else ""
