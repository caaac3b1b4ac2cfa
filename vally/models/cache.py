"""The on-disk verdict cache. Each entry is one file, written atomically, so runs can share the directory."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vally.support.ids import generate_id

#: Increment this when the meaning of an entry or its key changes.
CACHE_VERSION = 1
MAX_CACHE_BYTES = 256 * 2**20
# Keys are uniformly distributed, so each shard can enforce its own size limit without reading the others.
_SHARD_COUNT = 256
_BLOCK_BYTES = 4096
_WRITES_PER_TRIM = 32


def get_cache_directory() -> Path:
    """Return the cache directory under `XDG_CACHE_HOME`, or else under `~/.cache`."""
    cache_home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(
        cache_home if os.path.isabs(cache_home) else os.path.expanduser("~/.cache"),
        "vally",
        f"judge-v{CACHE_VERSION}",
    )


class VerdictCache:
    """A least-recently-used cache of at most `max_bytes`. Keys are hexadecimal digests."""

    def __init__(
        self, directory: Path, on_error: Callable[[OSError], None], max_bytes: int = MAX_CACHE_BYTES
    ) -> None:
        self.directory = directory
        self._on_error = on_error
        self._max_shard_bytes = max_bytes // _SHARD_COUNT
        self._write_counts: Counter[str] = Counter()

    def get(self, key: str) -> bytes | None:
        """Return the entry for `key` and mark it as used, or return `None` if it cannot be read."""
        path, data = f"{self.directory}/{key[:2]}/{key}", None
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            data = file.read()
            os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        """Store `data` under `key`. A write error is passed to `on_error` and not raised."""
        shard = f"{self.directory}/{key[:2]}"
        temporary_path = f"{shard}/{generate_id()}.tmp"
        try:
            if shard not in self._write_counts:
                # Verdicts quote what agents did, which other users of the machine need not see.
                self.directory.mkdir(0o700, parents=True, exist_ok=True)
                Path(shard).mkdir(exist_ok=True)
            with open(temporary_path, "wb", buffering=_BLOCK_BYTES) as file:
                file.write(data)
            os.replace(temporary_path, f"{shard}/{key}")
        except OSError as error:
            self._write_counts.pop(shard, None)
            self._on_error(error)
            return
        self._write_counts[shard] += 1
        if self._write_counts[shard] >= _WRITES_PER_TRIM:
            self._trim_shard(shard)

    def close(self) -> None:
        """Evict the excess entries of each shard that was written since its last eviction."""
        for shard in list(self._write_counts):
            self._trim_shard(shard)

    def _trim_shard(self, shard: str) -> None:
        del self._write_counts[shard]
        # Another run may be trimming the same shard, and then it completes the eviction.
        with suppress(OSError), os.scandir(shard) as entries:
            used_bytes = 0
            for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime_ns):
                used_bytes += -(-entry.stat().st_size // _BLOCK_BYTES) * _BLOCK_BYTES
                if used_bytes > self._max_shard_bytes:
                    os.unlink(entry)
