"""Reading of workspace files, which may have any type and size."""

import codecs
import json
import os
import stat
from io import BufferedReader, FileIO, TextIOWrapper
from typing import TextIO

from vally.errors import GraderError
from vally.graders.base import Submission

MIB = 1 << 20
_WIDE_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def workspace_of(submission: Submission) -> str:
    """Return the path of the trial's workspace.

    Args:
        submission: The trial being graded.

    Returns:
        The trajectory's `work_dir`, which is an existing directory.

    Raises:
        GraderError: If the trajectory has no workspace, or the directory does not exist.
    """
    work_dir = submission.trajectory.work_dir
    if not work_dir:
        raise GraderError("the trajectory has no `workDir`. Give the directory with --workspace.")
    if not os.path.isdir(work_dir):
        raise GraderError(f"the workspace {work_dir} does not exist. Give the directory with --workspace.")
    return work_dir


def open_binary(path: str, max_bytes: int) -> BufferedReader:
    """Open `path` for binary reading.

    Raise `OSError` unless it is a regular file of at most `max_bytes`.
    """
    # The flags apply if the file was replaced by a link or a pipe after it was listed.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes:
        return BufferedReader(FileIO(descriptor))
    os.close(descriptor)
    reason = f"over {max_bytes // MIB:,} MiB" if status.st_size > max_bytes else "not a regular file"
    raise OSError(0, reason, path)


def open_text(path: str, max_bytes: int) -> TextIO:
    """Open `path` for text reading, without newline translation.

    Raise `OSError` unless it is a regular file of at most `max_bytes`.
    """
    file = open_binary(path, max_bytes)
    return TextIOWrapper(file, _get_encoding(file.peek(4)), errors="replace", newline="")


def decode_content(content: bytes) -> str:
    """Decode `content` as `open_text` does, replacing invalid bytes."""
    return content.decode(_get_encoding(content), errors="replace")


def _get_encoding(content: bytes) -> str:
    """Return the encoding of `content`: UTF-16 or UTF-32 if it has that BOM, otherwise UTF-8."""
    return json.detect_encoding(content) if content.startswith(_WIDE_BYTE_ORDER_MARKS) else "utf-8-sig"


def to_printable_path(path: str) -> str:
    """Return `path` with U+FFFD for each byte that is not UTF-8, which JSON cannot represent."""
    return path if path.isascii() else os.fsencode(path).decode(errors="replace")
