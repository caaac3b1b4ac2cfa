"""Detection of the files and directories that vally itself wrote inside a directory fixture."""

import os
import re
import stat
from collections.abc import Set as AbstractSet
from functools import lru_cache
from pathlib import Path

from transports.compressed_files import COMPRESSION_SUFFIXES, open_decompressed

_MARKER_SUFFIX = ".vally-workspace"
#: A directory that has both files of a pair is a run directory, or the output of `experiment merge`. The
#: second pair also matches Microsoft Vally's run directories.
_RUN_DIRECTORY_FILES = (
    ("run.json", "journal.jsonl"),
    ("results.jsonl", "eval-results.md"),
    ("experiment-manifest.json", "plan-snapshot.json"),
)
#: The user's signing key and judge cache.
_USER_STATE = re.compile(r"/vally/(signing-key|judge-v\d+)$")

_COMPRESSION_PATTERN = "|".join(map(re.escape, COMPRESSION_SUFFIXES))
#: Only a file with one of these extensions is opened, so source files cost no system call.
_RESULTS_SUFFIX = re.compile(
    rf"\.(?:jsonl?|ndjson|txt|log|out|html?|db|sqlite3?)(?:{_COMPRESSION_PATTERN})?\Z"
)
_SQLITE_SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")
_HEADER_BYTES = 1024
#: Trial records, an HTML report, or a viewer store, which has its application ID at offset 68.
_RESULTS_HEADER = re.compile(
    rb'\{\s*"type":\s*"(?:trial-result|run-summary)"'
    rb"|<!doctype html>.*require-trusted-types-for.*<title>vally</title>"
    rb"|SQLite format 3\x00.{52}valy",
    re.S,
)


def get_retention_marker(workspace: Path) -> Path:
    """Return the path of the marker file that identifies `workspace` as a retained workspace."""
    return workspace.with_name(f".{workspace.name}{_MARKER_SUFFIX}")


def is_vally_output(path: str, is_directory: bool, sibling_names: AbstractSet[str]) -> bool:
    """Return whether `path` is a run directory, a retained workspace or its marker, or vally's state."""
    # A CI job may have its home or cache directory inside the project.
    if _USER_STATE.search(path):
        return True
    if not is_directory:
        return path.endswith((_MARKER_SUFFIX, ".vally-owner"))
    name = os.path.basename(path)
    return (
        name == "vally-results"
        or f".{name}{_MARKER_SUFFIX}" in sibling_names
        or (name.endswith("-workspace") and os.path.isfile(f"{path.removesuffix('-workspace')}/SKILL.md"))
        or any(all(os.path.isfile(f"{path}/{file}") for file in pair) for pair in _RUN_DIRECTORY_FILES)
    )


def is_results_file(path: str, status: os.stat_result) -> bool:
    """Return whether `path` contains trial records, an HTML report or viewer store data.

    The file names are user-defined, so the header is checked. `status` is the `lstat` of `path`.
    """
    if path.endswith(_SQLITE_SIDECAR_SUFFIXES):
        path = path.rpartition("-")[0]
        return os.path.isfile(path) and is_results_file(path, os.lstat(path))
    return (
        bool(_RESULTS_SUFFIX.search(path))
        and stat.S_ISREG(status.st_mode)
        and _has_results_header(path, status.st_ctime_ns, status.st_size)
    )


@lru_cache(maxsize=32_768)
def _has_results_header(path: str, changed_ns: int, size: int) -> bool:
    """Return whether the file at `path` starts with `_RESULTS_HEADER`.

    `changed_ns` and `size` only invalidate the cache.
    """
    try:
        with open_decompressed(Path(path), _HEADER_BYTES) as file:
            return bool(_RESULTS_HEADER.match(file.read(_HEADER_BYTES)))
    except OSError:
        return False
