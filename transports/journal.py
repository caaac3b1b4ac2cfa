"""An append-only file of lines that survives a crash, with one writer at a time."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import DEFAULT_BUFFER_SIZE
from pathlib import Path
from typing import BinaryIO, Self

from transports.errors import Failure
from transports.stdio import write_all

_SYNC_INTERVAL_SECONDS = 0.25
# Filling the default buffer of 128 KiB takes longer than decoding a typical line.
_LINE_BUFFER_BYTES = 2**13


def lock_file(file: BinaryIO) -> bool:
    """Lock `file` exclusively until it is closed. Return False if another writer has the lock."""
    # `is_file_locked` holds a shared lock for a moment.
    for delay_seconds in (0, 0.01, 0.1):
        time.sleep(delay_seconds)
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def is_file_locked(path: Path) -> bool:
    """Return whether a live process holds the `lock_file` lock of `path`, which need not exist."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Journal:
    """An exclusively locked journal file. Writes are unbuffered, so they survive SIGKILL."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("a+b", buffering=0)
        if not lock_file(self._file):
            self._file.close()
            raise Failure(f"{path.parent} is being written by another process. Wait for it to end.")
        self._size = os.fstat(self._file.fileno()).st_size
        self._next_sync = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def recover(self) -> Iterator[tuple[int, bytes]]:
        """Yield each complete line with its offset, then remove a truncated last line left by a crash."""
        end = 0
        for offset, line in read_complete_lines(self.path):
            yield offset, line
            end = offset + len(line)
        self._truncate_file(end)

    def append(self, line: bytes) -> int:
        """Append `line` to the journal, and return its byte offset."""
        offset = self._size
        append_line(self._file.fileno(), line, str(self.path))
        self._size += len(line) + 1
        require_same_file(self._file.fileno(), self.path)
        # The fsync protects against power loss. It is rate-limited, so that fast trials share its cost.
        if time.monotonic() >= self._next_sync:
            os.fsync(self._file.fileno())
            self._next_sync = time.monotonic() + _SYNC_INTERVAL_SECONDS
        return offset

    def clear(self, backup_path: Path) -> None:
        """Copy the lines to `backup_path` and truncate the file. A rename would move the lock too."""
        shutil.copyfile(self.path, backup_path)
        self._truncate_file(0)

    def _truncate_file(self, size: int) -> None:
        self._file.truncate(size)
        self._size = size


def append_line(fd: int, line: bytes, name: str) -> None:
    """Append `line` and a newline to `fd`, and roll back a partial write on failure.

    `name` identifies the file in the error message.
    """
    end = os.lseek(fd, 0, os.SEEK_END)
    try:
        write_all(fd, line + b"\n", name)
    except Failure:
        os.ftruncate(fd, end)
        raise


def require_same_file(fd: int, path: str | Path) -> None:
    """Raise `Failure` unless `path` still names the open file `fd`. A write to a deleted file succeeds."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if os.path.samestat(os.fstat(fd), os.stat(path)):
            return
    raise Failure(f"{path} was deleted or moved while the run was writing it", "storage")


def read_complete_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and bytes of each newline-terminated line in `path`.

    This is safe during concurrent appends.
    """
    offset = 0
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):
                yield offset, line
                offset += len(line)


def read_line_at(path: Path, offset: int) -> bytes:
    """Return the line of `path` that starts at `offset`."""
    with open(path, "rb", buffering=_LINE_BUFFER_BYTES) as file:
        file.seek(offset)
        return file.readline()


def replace_file(
    path: Path, data: bytes | Iterable[bytes], *, sync: bool = True, mode: int | None = None
) -> None:
    """Replace the content of `path` with `data` atomically.

    If `sync` is false, the write is not durable across a power loss, which is acceptable for a
    file that can be regenerated.
    """
    # Each trial writes several files, and `Path` operations would cost as much as the system calls.
    directory, name = os.path.split(path)
    temporary_path = os.path.join(directory, f".{name}.{os.getpid()}")
    try:
        with open(temporary_path, "wb", buffering=DEFAULT_BUFFER_SIZE) as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except OSError as error:
        Path(temporary_path).unlink(missing_ok=True)
        raise Failure(f"cannot write {path}: {error.strerror}", "storage") from error
