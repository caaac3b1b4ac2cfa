"""Storage of complete records. Adjacent records are similar, so they are compressed together in blocks."""

from collections import deque
from collections.abc import Callable
from compression import zstd
from concurrent.futures import Executor, Future
from functools import lru_cache, partial
from sqlite3 import Connection

import msgspec

#: A record's original bytes, and the text of its diff files by path.
BlockEntry = tuple[bytes, dict[str, str]]

_MAX_PENDING_BLOCKS = 8


class BlockWriter:
    """A writer that compresses blocks on another thread while parsing continues. Call `flush` last."""

    def __init__(self, store: Connection, executor: Executor) -> None:
        self._store, self._executor = store, executor
        self._last_key: int = store.execute("SELECT coalesce(max(key), 0) FROM blocks").fetchone()[0]
        self._pending: deque[tuple[int, Future[bytes]]] = deque()
        self._compress = partial(zstd.ZstdCompressor(level=-5).compress, mode=zstd.ZstdCompressor.FLUSH_FRAME)

    def add_block(self, records: list[BlockEntry]) -> int:
        """Queue `records` as one block and return its key."""
        self._last_key += 1
        self._pending.append(
            (self._last_key, self._executor.submit(self._compress, msgspec.msgpack.encode(records)))
        )
        self.flush(max_pending=_MAX_PENDING_BLOCKS)
        return self._last_key

    def flush(self, max_pending: int = 0) -> None:
        """Insert queued blocks into the store until at most `max_pending` remain."""
        while len(self._pending) > max_pending:
            key, future = self._pending.popleft()
            self._store.execute("INSERT INTO blocks VALUES (?, ?)", [key, future.result()])


# A report reads each trial of a block in turn.
@lru_cache(maxsize=1)
def unpack_block(block: bytes) -> list[BlockEntry]:
    """Decompress and decode the records of `block`. Callers must not modify the result."""
    return msgspec.msgpack.decode(zstd.decompress(block), type=list[BlockEntry])


def create_block_reader(store: Connection) -> Callable[[int], list[BlockEntry]]:
    """Return a function that reads a block of `store` by its key, and caches the last block."""

    @lru_cache(maxsize=1)
    def read_block(key: int) -> list[BlockEntry]:
        return unpack_block(store.execute("SELECT records FROM blocks WHERE key = ?", [key]).fetchone()[0])

    return read_block
