"""Discovery of run directories and their metadata files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from transports.compressed_files import find_file_or_compressed, read_decompressed, remove_compression_suffix
from vally.engine.storage.manifest import MANIFEST_FILE, RunManifest, read_manifest
from vally.engine.storage.reading import SHARD_MANIFEST_FILE, find_results_file, read_snapshot_evals
from vally.engine.storage.run_directory import RESULTS_FILE
from vally.errors import RecordError, UserError
from vally.records.thresholds import ThresholdIndex
from vally.support.json_codec import decode_json

MAX_SEARCH_DEPTH = 7
_IGNORED_DIRECTORIES = frozenset({".git", ".venv", "venv", "node_modules", "__pycache__", ".cache"})


class DiscoveredRuns(NamedTuple):
    """The run directories and shard directories below a root."""

    runs: list[Path]
    #: Shard directories, which would otherwise appear to be complete runs with fewer stimuli.
    shards: list[Path]


def find_runs(root: Path) -> DiscoveredRuns:
    """Find the directories at or below `root` that contain `results.jsonl`, without descending into them."""
    if remove_compression_suffix(root).name == RESULTS_FILE and root.is_file():
        root = root.parent
    if not root.is_dir():
        raise UserError(
            f"{root} is not a directory. Pass a run directory, or a parent such as vally-results."
        )
    discovered = DiscoveredRuns([], [])
    for directory in _walk_run_directories(str(root.resolve()), MAX_SEARCH_DEPTH):
        if shard := next(filter(_is_shard, (directory, directory.parent)), None):
            discovered.shards.extend({shard} - set(discovered.shards))
        else:
            discovered.runs.append(directory)
    return discovered


def _walk_run_directories(directory: str, depth: int) -> Iterator[Path]:
    if os.path.isfile(find_results_file(Path(directory))):
        yield Path(directory)
    elif depth:
        with suppress(OSError):
            for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
                if entry.name not in _IGNORED_DIRECTORIES and entry.is_dir():
                    # A symlink may point to a run, but descending further could enter a cycle.
                    yield from _walk_run_directories(entry.path, 0 if entry.is_symlink() else depth - 1)


def _is_shard(directory: Path) -> bool:
    with suppress(OSError, RecordError, LookupError, TypeError):
        return bool(
            decode_json(read_decompressed(find_file_or_compressed(directory / SHARD_MANIFEST_FILE)))["shard"][
                "total"
            ]
            > 1
        )
    return False


def find_manifest(directory: Path, *, is_variant: bool) -> RunManifest | None:
    """Return the manifest in `directory`, or `None` if absent, as in Microsoft Vally.

    With `is_variant`, also check the parent directory: an experiment's variants share one
    manifest.
    """
    candidates = (directory, directory.parent) if is_variant else (directory,)
    return next(
        (read_manifest(candidate) for candidate in candidates if (candidate / MANIFEST_FILE).is_file()), None
    )


def read_planned_thresholds(directory: Path, manifest: RunManifest | None) -> ThresholdIndex:
    """Return the thresholds in `manifest`, or else in the plan snapshot above `directory`.

    A merged experiment has no `manifest`.
    """
    if manifest:
        return ThresholdIndex(manifest.plans)
    with suppress(OSError, UserError):
        return ThresholdIndex(read_snapshot_evals(directory.parent))
    return ThresholdIndex()
