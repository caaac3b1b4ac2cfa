"""The journal's entries, and an index of the executed trials, the graded trials and the usage."""

from array import array
from collections.abc import Iterator
from copy import copy
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from transports.journal import Journal, read_complete_lines, read_line_at
from vally.engine.budget import RunUsage
from vally.errors import RecordError, UserError
from vally.records.results import Grade, TrialResult
from vally.support.json_codec import decode_typed_json, encode_json


class ExecutedEntry(Struct, tag="executed"):
    """The result of an agent's attempt. It supersedes all previous entries of the trial."""

    trial: int
    result: TrialResult


class GradedEntry(Struct, tag="graded"):
    """The grade of the trial's latest execution."""

    trial: int
    grade: Grade


class MovedEntry(Struct, tag="moved"):
    """The files of the trial's record were moved to `folder`, so that another attempt could run."""

    trial: int
    folder: str


class UsageEntry(Struct, tag="spent"):
    """The run's total usage so far, including failed attempts and previous invocations."""

    total: RunUsage


JournalEntry = ExecutedEntry | GradedEntry | MovedEntry | UsageEntry
_ENTRY_DECODER = msgspec.json.Decoder(JournalEntry)
_NO_OFFSET = -1


class JournalIndex:
    """Holds two offsets for each trial, and reads entries from disk on demand. Reading needs no lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.usage = RunUsage()
        self.moved_directories: dict[int, str] = {}
        self._executed_offsets = array("q")
        self._graded_offsets = array("q")

    @classmethod
    def read(cls, path: Path, lines: Iterator[tuple[int, bytes]] | None = None) -> JournalIndex:
        """Index `lines`, or else the journal at `path`. Raise `UserError` if a line is corrupt."""
        index = cls(path)
        for line_number, (offset, line) in enumerate(lines or read_complete_lines(path), 1):
            try:
                index._index_entry(decode_typed_json(line, _ENTRY_DECODER), offset)
            except RecordError as error:
                raise UserError(
                    f"{path}: line {line_number} is corrupt: {error}. "
                    "Delete that line to do its work again, or start over with --resume --fresh."
                ) from None
        return index

    def record_entry(self, journal: Journal, entry: JournalEntry) -> None:
        """Append `entry` to `journal`, and index it."""
        self._index_entry(entry, journal.append(encode_json(entry)))

    def _index_entry(self, entry: JournalEntry, offset: int) -> None:
        if isinstance(entry, UsageEntry):
            self.usage = entry.total
        elif not 0 <= entry.trial < 2**28:
            raise RecordError(f"there is no trial {entry.trial}")
        elif isinstance(entry, MovedEntry):
            self.moved_directories[entry.trial] = entry.folder
        else:
            if (missing_count := entry.trial + 1 - len(self._executed_offsets)) > 0:
                # The arrays double, because the small steps of `array` leave megabytes of holes in the heap.
                padding = array("q", [_NO_OFFSET]) * max(missing_count, len(self._executed_offsets))
                self._executed_offsets.extend(padding)
                self._graded_offsets.extend(padding)
            if isinstance(entry, ExecutedEntry):
                self._executed_offsets[entry.trial] = offset
                self.moved_directories.pop(entry.trial, None)
            self._graded_offsets[entry.trial] = offset if isinstance(entry, GradedEntry) else _NO_OFFSET

    def __bool__(self) -> bool:
        """Return whether any trial has been executed."""
        return bool(self._executed_offsets)

    def has_result(self, trial_number: int) -> bool:
        """Return whether the trial has been executed."""
        return (
            trial_number < len(self._executed_offsets) and self._executed_offsets[trial_number] != _NO_OFFSET
        )

    def read_result(self, trial_number: int) -> TrialResult | None:
        """Return the trial's latest result with its grade, or None if it has not been executed."""
        if not self.has_result(trial_number):
            return None
        executed = self._read_entry(self._executed_offsets[trial_number])
        assert isinstance(executed, ExecutedEntry)
        if self._graded_offsets[trial_number] != _NO_OFFSET:
            graded = self._read_entry(self._graded_offsets[trial_number])
            assert isinstance(graded, GradedEntry)
            executed.result.grade_result = graded.grade
        if (directory := self.moved_directories.get(trial_number)) and (
            saved_workspace := executed.result.saved_workspace
        ):
            executed.result.saved_workspace = replace(
                saved_workspace, patch=f"{directory}/{Path(saved_workspace.patch).name}"
            )
            # The other attempt also replaced a retained workspace.
            executed.result.workspace_path = None
        return executed.result

    def read_results(self) -> Iterator[tuple[int, TrialResult]]:
        """Return an iterator over the number and the result of each executed trial."""
        return (
            (number, result)
            for number in range(len(self._executed_offsets))
            if (result := self.read_result(number))
        )

    def _read_entry(self, offset: int) -> JournalEntry:
        entry: JournalEntry = decode_typed_json(read_line_at(self.path, offset), _ENTRY_DECODER)
        return entry


class MemoryJournalIndex(JournalIndex):
    """The index of an unsaved run. Its entries are in a list, and each offset is a list index."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._entries: list[JournalEntry] = []

    def append_entry(self, entry: JournalEntry) -> None:
        """Store `entry` in memory, and index it."""
        self._index_entry(entry, len(self._entries))
        self._entries.append(entry)

    def _read_entry(self, offset: int) -> JournalEntry:
        entry = self._entries[offset]
        # The caller assigns the grade to the result, so it is copied.
        return ExecutedEntry(entry.trial, copy(entry.result)) if isinstance(entry, ExecutedEntry) else entry
