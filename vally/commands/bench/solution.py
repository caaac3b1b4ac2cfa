"""Collection of the executor's output, and its restoration for the judge. Symlinks are never followed."""

import os
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import msgspec

from transports.errors import Failure
from transports.journal import replace_file
from vally.commands.bench.config import SolutionFile
from vally.commands.bench.sources import SOURCES_DIRECTORY
from vally.errors import RecordError
from vally.executors.agent_process import is_regular_file_within
from vally.judges.files import GENERATED_DIRECTORIES
from vally.records.bench_files import NOTES_FILE, SOLUTION_FILE
from vally.support.json_codec import decode_typed_json, encode_indented_json
from vally.support.secrets import Secrets
from vally.workspaces import filesystem
from vally.workspaces.artifacts import MAX_ARTIFACT_BYTES

if TYPE_CHECKING:
    from tarfile import TarFile

SNAPSHOT_FILE = "workspace-snapshot.tar.gz"
#: The part of the snapshot that an export includes.
SOLUTION_SNAPSHOT_FILE = "solution-snapshot.tar.gz"
#: The workspace path in stored solutions, and in backends that can mount it there.
WORKSPACE_MOUNT = Path("/workspace")
MAX_TEXT_BYTES = 16 * 2**20

_SOLUTION_PREFIX = "solution__"
_FILES_DECODER = msgspec.json.Decoder(list[SolutionFile])
# Agents load instructions from these, so the executor's copies must not reach the judge.
_AGENT_CONFIG_NAMES = frozenset(
    {".claude", ".codex", ".gemini", ".agents", ".mcp.json", ".env", ".git"}
    | {"CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", "AGENTS.override.md", "GEMINI.md"}
)


def save_solution(workspace: Path, directory: Path, secrets: Secrets) -> list[SolutionFile]:
    """Save the solution files, notes and snapshot of `workspace` in `directory`.

    Return the solution files, with `secrets` masked. This function performs blocking I/O.
    """
    files = [
        SolutionFile(secrets.mask(file.path), secrets.mask(file.content))
        for file in _collect_solution_files(workspace)
    ]
    files.sort(key=lambda file: file.path)
    if notes := read_agent_file(workspace / "notes.md", workspace):
        (directory / NOTES_FILE).write_bytes(secrets.mask_bytes(notes))
    write_snapshot(workspace, directory / SNAPSHOT_FILE, secrets)
    replace_file(directory / SOLUTION_FILE, encode_indented_json(files))
    return files


def read_agent_file(path: Path, root: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return up to `max_bytes` of a regular file under `root`, or `b""` for any other `path`."""
    if not is_regular_file_within(path, root):
        return b""
    with path.open("rb") as file:
        return file.read(max_bytes)


def _collect_solution_files(workspace: Path) -> Iterator[SolutionFile]:
    root = workspace / "solution"
    if root.is_symlink() or not root.is_dir():
        return
    sizes = {
        name: status.st_size for name, status in filesystem.walk_tree(root) if stat.S_ISREG(status.st_mode)
    }
    prefixed_names = [name for name in sizes if f"/{_SOLUTION_PREFIX}" in f"/{name}"]
    # If no file has the prefix, the unprefixed files are the solution.
    names = prefixed_names or [
        name for name in sizes if GENERATED_DIRECTORIES.isdisjoint(name.split("/")[:-1])
    ]
    remaining_bytes = MAX_TEXT_BYTES
    for name in names:
        if b"\0" in (data := read_agent_file(root / name, root)):
            continue
        if (remaining_bytes := remaining_bytes - sizes[name]) < 0:
            raise Failure(
                f"the solution has over {MAX_TEXT_BYTES >> 20} MiB of text, which no judge can read"
            )
        path = os.fsencode(f"/{name}".replace(f"/{_SOLUTION_PREFIX}", "/")).decode(errors="replace")
        yield SolutionFile(f"{WORKSPACE_MOUNT}/solution{path}", data.decode(errors="replace"))


def write_snapshot(workspace: Path, path: Path, secrets: Secrets) -> None:
    """Archive `workspace`, except its sources, to `path` with `secrets` masked.

    This function performs blocking I/O.
    """
    import tarfile

    # The mode `w:gz` leaves half a megabyte in a reference cycle.
    with tarfile.open(path, "w|gz", compresslevel=1) as archive:
        archive.add(workspace, WORKSPACE_MOUNT.name, recursive=False)
        for name, status in filesystem.walk_tree(workspace):
            filesystem.raise_if_cancelled()
            if name.partition("/")[0] == SOURCES_DIRECTORY:
                continue
            entry, data = tarfile.TarInfo(secrets.mask(f"{WORKSPACE_MOUNT.name}/{name}")), b""
            entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
            if stat.S_ISDIR(status.st_mode):
                entry.type = tarfile.DIRTYPE
            elif stat.S_ISLNK(status.st_mode):
                entry.type, entry.linkname = tarfile.SYMTYPE, secrets.mask(os.readlink(workspace / name))
            elif stat.S_ISREG(status.st_mode) and status.st_size <= MAX_ARTIFACT_BYTES:
                data = secrets.mask_bytes(read_agent_file(workspace / name, workspace, status.st_size))
            else:
                continue
            entry.size = len(data)
            archive.addfile(entry, BytesIO(data))


def build_solution_snapshot(snapshot: Path, should_include: Callable[[Path], bool]) -> bytes:
    """Return an archive of the solution directory in `snapshot`, without dependencies and build output.

    Only regular files whose path satisfies `should_include` are copied. Raise `ValueError` if `snapshot` is
    corrupt.
    """
    import tarfile

    buffer = BytesIO()
    with _open_snapshot(snapshot) as source, tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for entry in source:
            path = Path(entry.name)
            is_generated = not GENERATED_DIRECTORIES.isdisjoint(path.parts[:-1])
            if (
                entry.isfile()
                and path.parts[1:2] == ("solution",)
                and (not is_generated or f"/{_SOLUTION_PREFIX}" in entry.name)
                and should_include(path)
            ):
                archive.addfile(entry, source.extractfile(entry))
    return buffer.getvalue()


@contextmanager
def _open_snapshot(snapshot: Path) -> Iterator[TarFile]:
    import tarfile

    try:
        with tarfile.open(snapshot) as archive:
            yield archive
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise ValueError(f"{snapshot.name} is corrupt: {error}") from None


def read_solution(directory: Path) -> list[SolutionFile] | None:
    """Return the solution stored in `directory`, or `None`. Raise `Failure` if it is corrupt."""
    try:
        return decode_typed_json((directory / SOLUTION_FILE).read_bytes(), _FILES_DECODER)
    except FileNotFoundError:
        return None
    except RecordError as error:
        raise Failure(f"{directory / SOLUTION_FILE} is corrupt: {error}. Execute that test again.") from None


def read_notes(directory: Path) -> str:
    """Return the agent's notes stored in `directory`, or an empty string."""
    try:
        return (directory / NOTES_FILE).read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return ""


async def restore_solution(directory: Path, workspace: Path) -> None:
    """Copy the snapshot in `directory`, or else its solution files, into the provisioned `workspace`."""
    async with filesystem.create_temporary_directory() as root:
        with filesystem.convert_errors_to_failure(f"could not restore the workspace from {directory}"):
            snapshots = (directory / SNAPSHOT_FILE, directory / SOLUTION_SNAPSHOT_FILE)
            if snapshot := next(filter(Path.is_file, snapshots), None):
                await anyio.to_thread.run_sync(_extract_snapshot, snapshot, root)
            else:
                _write_solution_files(read_solution(directory) or [], root)
        await filesystem.copy_paths([filesystem.CopyOperation(root, workspace, ".")])


def _extract_snapshot(snapshot: Path, root: Path) -> None:
    links: dict[Path, str] = {}
    with _open_snapshot(snapshot) as archive:
        for entry in archive:
            parts = Path(entry.name).parts[1:]
            if (
                not parts
                or ".." in parts
                or parts[0] == SOURCES_DIRECTORY
                or not _AGENT_CONFIG_NAMES.isdisjoint(parts)
            ):
                continue
            path = root.joinpath(*parts)
            (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if entry.issym():
                links[path] = entry.linkname
            elif entry.isfile() and (content := archive.extractfile(entry)):
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(entry.mode & 0o755 | 0o600)
    # Create symlinks last, so that no write follows one, and remove those that resolve outside `root`.
    for path, target in links.items():
        path.symlink_to(target)
    for path in [path for path in links if not Path(os.path.realpath(path)).is_relative_to(root)]:
        path.unlink()


def _write_solution_files(files: Sequence[SolutionFile], root: Path) -> None:
    for file in files:
        path = Path(os.path.normpath(root / file.path.removeprefix(f"{WORKSPACE_MOUNT}/")))
        if root in path.parents:
            # Stored paths omit the prefix, by which the files may import one another.
            path = path.with_name(_SOLUTION_PREFIX + path.name.removeprefix(_SOLUTION_PREFIX))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.content.encode())
