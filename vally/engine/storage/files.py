"""The reporters that write a run's records and its state file."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from time import monotonic
from typing import BinaryIO, override

from msgspec.structs import replace

from transports.journal import append_line, replace_file, require_same_file
from transports.stdio import OutputStream
from vally.engine.plan import PlannedTrial, to_file_name
from vally.engine.reporter import Reporter
from vally.engine.storage.run_directory import (
    DIFFS_DIRECTORY,
    RESULTS_FILE,
    STATE_FILE,
    SUMMARY_FILE,
    count_tests_per_target,
)
from vally.records.results import RunSummary, TrialResult
from vally.records.trajectory import Trajectory
from vally.support.json_codec import encode_json

#: Up to this many trials, the state file is written after every stage.
_MAX_UNTHROTTLED_TRIAL_COUNT = 100


class RecordStream(Reporter):
    """Writes records to a stream, with their diffs inline."""

    def __init__(self, output: OutputStream) -> None:
        self._output = output

    @override
    async def handle_result(self, trial: PlannedTrial, result: TrialResult) -> None:
        await self._output.write(encode_json(result) + b"\n")

    @override
    async def handle_run_finish(self, summary: RunSummary) -> None:
        await self._output.write(encode_json(summary) + b"\n")


class ResultsFile(Reporter):
    """Writes `results.jsonl`, with diffs in separate files. A resumed run rewrites it from the journal."""

    saves_results = True
    _file: BinaryIO

    @property
    def directory(self) -> Path:
        """The directory that contains the file."""
        return self.run.directory.path

    @override
    async def handle_run_start(self) -> None:
        # A resume that is killed must not leave the verdict of the previous invocation.
        (self.directory / SUMMARY_FILE).unlink(missing_ok=True)
        self._file = (self.directory / RESULTS_FILE).open("wb", buffering=0)

    @override
    async def handle_result(self, trial: PlannedTrial, result: TrialResult) -> None:
        trajectory = result.trajectory
        if trajectory and (trajectory.diff is not None or trajectory.turn_diffs):
            result = replace(result, trajectory=self._move_diffs_to_files(trial, trajectory))
        self._write_record(result)

    @override
    def update_summary(self, summary: RunSummary) -> None:
        summary.jsonl_path = self._file.name

    @override
    async def handle_run_finish(self, summary: RunSummary) -> None:
        with self._file:
            self._write_record(summary)

    def _write_record(self, record: object) -> None:
        append_line(self._file.fileno(), encode_json(record), self._file.name)
        require_same_file(self._file.fileno(), self._file.name)

    def _move_diffs_to_files(self, trial: PlannedTrial, trajectory: Trajectory) -> Trajectory:
        names = [trial.plan.name, trial.case.stimulus.name, *([trial.plan.model] if trial.plan.model else [])]
        name_segments = [
            f"{trial.number:04}",
            *map(to_file_name, names),
            *([f"trial-{trial.index}"] if trial.case.trials.count > 1 else []),
        ]

        def save_diff(diff: str | None, *suffixes: str) -> str | None:
            if diff is None:
                return None
            name = f"{DIFFS_DIRECTORY}/{'__'.join([*name_segments, *suffixes])}.diff"
            (self.directory / DIFFS_DIRECTORY).mkdir(exist_ok=True)
            replace_file(self.directory / name, diff.encode(), sync=False)
            return name

        turn_diffs = [
            replace(turn_diff, diff=None, diff_path=save_diff(turn_diff.diff, f"turn-{turn_diff.turn}"))
            for turn_diff in trajectory.turn_diffs or []
        ]
        return replace(
            trajectory, diff=None, diff_path=save_diff(trajectory.diff), turn_diffs=turn_diffs or None
        )


class StateFile(Reporter):
    """Writes `pipeline-state.json`, a summary of the journal for other programs.

    It must be the last reporter, because it marks the run as finished.
    """

    saves_results = True

    def __init__(self) -> None:
        #: Maps a trial number to 1 once it is executed, and to 2 once it is graded.
        self._progress = bytearray()
        self._next_write_seconds = 0.0

    @override
    async def handle_run_start(self) -> None:
        # A run with `--output jsonl` has no `ResultsFile` that removes this one.
        (self.run.directory.path / SUMMARY_FILE).unlink(missing_ok=True)
        self._progress = bytearray(len(self.run.schedule))
        for trial in self.run.schedule if self.run.directory.is_resumed else ():
            if stored := self.run.directory.index.read_result(trial.number):
                self._update_progress(trial, stored)
        self._write_state(has_ended=False)

    @override
    async def handle_execution(self, trial: PlannedTrial, result: TrialResult) -> None:
        await self.handle_result(trial, result)

    def _update_progress(self, trial: PlannedTrial, result: TrialResult) -> None:
        self._progress[trial.number] = (
            0 if result.status == "error" else 1 if self.run.should_grade(trial, result) else 2
        )

    @override
    async def handle_result(self, trial: PlannedTrial, result: TrialResult) -> None:
        self._update_progress(trial, result)
        if len(self._progress) <= _MAX_UNTHROTTLED_TRIAL_COUNT or monotonic() >= self._next_write_seconds:
            self._write_state(has_ended=False)

    @override
    async def handle_run_finish(self, summary: RunSummary) -> None:
        self._write_state(has_ended=not summary.interrupted)

    def _write_state(self, *, has_ended: bool) -> None:
        start_seconds = monotonic()
        required_trials = filter(self.run.is_trial_required, self.run.schedule)
        min_progress = min((self._progress[trial.number] for trial in required_trials), default=2)
        stage = "execute" if min_progress == 0 else "report" if min_progress == 2 and has_ended else "judge"
        replace_file(self.run.directory.path / STATE_FILE, self._encode_state(stage))
        # The file grows with the run, so writing it after each trial would make the run quadratic.
        self._next_write_seconds = monotonic() + max(0.5, 100 * (monotonic() - start_seconds))

    def _encode_state(self, stage: str) -> Iterator[bytes]:
        """Yield the JSON of the state file for `stage`, in chunks to bound memory use."""
        created_at, test_count = (
            self.run.directory.manifest.created_at,
            count_tests_per_target(self.run.plans),
        )
        yield encode_json({"stage": stage, "startedAt": created_at, "testCases": test_count}).removesuffix(
            b"}"
        )
        yield b',"completed":{"execute":{'
        yield from self._encode_completed_trials(1)
        yield b'},"judge":{'
        yield from self._encode_completed_trials(2)
        yield b"}}}\n"

    def _encode_completed_trials(self, min_progress: int) -> Iterator[bytes]:
        plans = sorted(self.run.plans, key=lambda plan: plan.variant)
        trials = (
            trial
            for plan in plans
            for case in plan.cases
            for trial in self.run.schedule.iterate_trials(plan, case)
        )
        completed = (trial for trial in trials if self._progress[trial.number] >= min_progress)
        for variant_index, (variant, group) in enumerate(
            groupby(completed, key=lambda trial: trial.plan.variant)
        ):
            yield b"," * bool(variant_index) + encode_json(variant) + b":["
            yield from (b"," * bool(index) + encode_json(trial.test_id) for index, trial in enumerate(group))
            yield b"]"
