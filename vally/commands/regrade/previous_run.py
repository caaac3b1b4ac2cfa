"""The run to regrade. Its trials are spooled to disk, and only the data for planning stays in memory."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vally.engine import (
    MANIFEST_FILE,
    PlanEntry,
    StoredTrial,
    TrialSpool,
    find_results_file,
    is_run_directory,
    read_eval_summaries,
    read_manifest,
    read_run,
    relocate_path,
)
from vally.errors import GraderError
from vally.graders.diffs import read_diff_file
from vally.records.results import EvalSummary, Verdict, resolve_threshold
from vally.records.trajectory import RecordedStimulus, Trajectory, TurnDiff


class PlanKey(NamedTuple):
    """The fields that identify a plan within a run."""

    name: str
    path: str
    variant: str
    model: str | None


class PreviousTrial(NamedTuple):
    """The in-memory summary of a stored trial, with the location of its record in the spool."""

    trial_index: int
    spool_location: tuple[int, int]
    #: The base directory of the trial's patch path.
    run_directory: Path
    verdict: Verdict
    threshold: float | None
    #: For each grader result, whether it completed without an error. `None` if the trial cannot be graded.
    succeeded: tuple[bool, ...] | None


@dataclass
class PreviousCase:
    """The stored trials of one stimulus."""

    trials: list[PreviousTrial] = field(default_factory=list)
    #: The number of trials that the run planned.
    planned_count: int = 1
    recorded_stimulus: RecordedStimulus | None = None


@dataclass
class PreviousPlan:
    """The stored cases of one eval, variant and model."""

    #: `None` for Microsoft Vally's runs and files of records, which do not store their grades' inputs.
    entry: PlanEntry | None = None
    summary: EvalSummary | None = None
    cases: dict[str, PreviousCase] = field(default_factory=dict)
    #: The current location of the plan's spec. `None` if the records name no spec.
    spec_path: Path | None = None
    #: Whether the run's signature shows that this user named `spec_path`.
    is_spec_path_signed: bool = False


def read_previous_run(path: Path, spool: TrialSpool) -> dict[PlanKey, PreviousPlan]:
    """Read the run at `path` into `spool`. Raise `UserError` if it has no readable trial."""
    plans: dict[PlanKey, PreviousPlan] = {}
    manifest = read_manifest(path) if (path / MANIFEST_FILE).is_file() else None
    for entry in manifest.plans if manifest else ():
        key = PlanKey(entry.name, entry.eval_file_path, entry.variant, entry.model)
        plans[key] = PreviousPlan(
            entry, cases={name: PreviousCase() for name in entry.stimuli if name not in entry.row_ranges}
        )
    # In formats 1 and 2, the resume of a moved project left the previous path in the records.
    key_counts = Counter(key._replace(path="") for key in plans)
    unique_keys = {key._replace(path=""): key for key in plans if key_counts[key._replace(path="")] == 1}
    # Most trials share a directory, and resolving it takes longer than decoding a trial.
    find_candidates = cache(_list_candidate_directories)
    for stored in read_run(path):
        result = stored.result
        key = PlanKey(result.eval_name, result.eval_file_path, result.variant, result.model)
        key = unique_keys.get(key._replace(path=""), key)
        case = plans.setdefault(key, PreviousPlan()).cases.setdefault(result.stimulus, PreviousCase())
        case.trials.append(_spool_trial(stored, spool, _find_run_directory(stored, find_candidates)))
        case.planned_count = max(case.planned_count, result.total_trials or 1)
        case.recorded_stimulus = case.recorded_stimulus or (
            result.trajectory.stimulus if result.trajectory else None
        )
    records_path = find_results_file(path) if path.is_dir() else path
    for summary in read_eval_summaries(records_path) if records_path.is_file() else ():
        if plan := plans.get(PlanKey(summary.name, summary.eval_file_path, summary.variant, summary.model)):
            plan.summary = summary
    for plan in plans.values():
        for case in plan.cases.values():
            case.trials.sort(key=lambda trial: trial.trial_index)
    stored_directory = manifest.directory if manifest else None
    for key, plan in plans.items():
        plan.spec_path = relocate_path(key.path, stored_directory, path) if key.path else None
    if manifest and manifest.is_signed:
        for key, plan in plans.items():
            plan.is_spec_path_signed = plan.entry is not None and str(plan.spec_path) == key.path
    return plans


def list_run_directories(plans: Mapping[PlanKey, PreviousPlan]) -> list[Path]:
    """Return the distinct run directories of the trials in `plans`."""
    cases = (case for plan in plans.values() for case in plan.cases.values())
    return list(dict.fromkeys(trial.run_directory for case in cases for trial in case.trials))


def _spool_trial(stored: StoredTrial, spool: TrialSpool, run_directory: Path) -> PreviousTrial:
    result, grade, succeeded = stored.result, stored.result.grade_result, None
    if result.trajectory:
        for owner in (result.trajectory, *(result.trajectory.turn_diffs or ())):
            _inline_diff(owner, stored.directory)
        if result.status == "success":
            succeeded = tuple(not detail.has_error for detail in (grade and grade.details) or ())
    threshold = resolve_threshold(grade, stored.threshold)
    return PreviousTrial(
        result.trial_index or 0,
        spool.write_result(result),
        run_directory,
        stored.verdict,
        threshold,
        succeeded,
    )


def _list_candidate_directories(directory: Path, recorded_directory: str | None) -> list[Path]:
    """Return the run directories among `directory`, its parent and `recorded_directory`."""
    recorded = [] if recorded_directory is None else [Path(recorded_directory)]
    # A record can name any path, and the files found there are copied, so only a run directory qualifies.
    return list(filter(is_run_directory, [directory, directory.resolve().parent, *recorded]))


def _find_run_directory(
    stored: StoredTrial, find_candidates: Callable[[Path, str | None], list[Path]]
) -> Path:
    """Return the directory that contains the files of the trial `stored`."""
    workspace = stored.result.saved_workspace
    if workspace and os.path.isfile(stored.directory / workspace.patch):
        return stored.directory
    for directory in find_candidates(stored.directory, workspace.run_dir if workspace else None):
        if workspace is None or os.path.isdir((directory / workspace.patch).parent):
            return directory
    return stored.directory


def _inline_diff(owner: Trajectory | TurnDiff, directory: Path) -> None:
    """Inline the sidecar diff of `owner`, so that the new run does not depend on the previous run's files."""
    path, owner.diff_path = owner.diff_path, None
    try:
        if path is not None and owner.diff is None:
            owner.diff = read_diff_file(str(directory), path)
    except GraderError as error:
        setattr(owner, "error" if isinstance(owner, TurnDiff) else "diff_error", str(error))
