import pytest

from transports.errors import Failure
from transports.journal import Journal, read_complete_lines, read_line_at


def test_recover_removes_truncated_last_line(tmp_path):
    path = tmp_path / "journal"
    path.write_bytes(b"one\ntwo\nthr")
    with Journal(path) as journal:
        assert list(journal.recover()) == [(0, b"one\n"), (4, b"two\n")]
        assert journal.append(b"three") == 8
    assert list(read_complete_lines(path)) == [(0, b"one\n"), (4, b"two\n"), (8, b"three\n")]
    assert read_line_at(path, 4) == b"two\n"


def test_journal_lock_is_exclusive(tmp_path):
    with Journal(tmp_path / "journal"), pytest.raises(Failure, match="another process"):
        Journal(tmp_path / "journal")
    with Journal(tmp_path / "journal") as journal:
        assert journal.append(b"free again") == 0
