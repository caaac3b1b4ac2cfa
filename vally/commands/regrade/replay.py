"""Replay of the stored trials of one stimulus, with the grader results that are still valid."""

import os
import shutil
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from vally.commands.regrade.previous_run import PreviousCase, PreviousTrial
from vally.engine import (
    Case,
    Fingerprint,
    PlannedTrial,
    RecordedTrial,
    TrialSpool,
    add_workspace_writers,
    build_empty_result,
    is_run_directory,
    relocate_skills,
    to_recorded_stimulus,
)
from vally.records.results import SavedWorkspace, TrialResult
from vally.records.trajectory import RecordedStimulus
from vally.support.secrets import Secrets

_NOT_RUN_MESSAGE = (
    "the earlier run stopped before this trial. Finish it with `vally eval --resume`, then regrade."
)
_COPIED_FIELDS = (
    "status",
    "duration_ms",
    "error",
    "error_source",
    "error_kind",
    "earlier_attempts",
    "skip_reason",
    "rerun",
    "redacted",
    "trajectory",
)


class TrialReplayer:
    """A source of recorded trials for one case."""

    def __init__(
        self,
        case: Case,
        previous_case: PreviousCase,
        previous_fingerprint: Fingerprint | None,
        spool: TrialSpool,
        secrets: Secrets,
    ) -> None:
        """Create a replayer. If `previous_fingerprint` is `None`, no result is reused."""
        self.case = case
        self.trials = previous_case.trials
        self._previous_hashes = previous_fingerprint.graders if previous_fingerprint else []
        self._spool = spool
        self._secrets = secrets
        self.get_reusable_results = cache(self._find_reusable_results)
        #: The value is shared by the trials, unless the case is a data set row, because memory must not grow
        #: with a data set.
        self._recorded_stimulus: RecordedStimulus | None = None

    def _find_reusable_results(self, succeeded: tuple[bool, ...]) -> dict[int, int]:
        """Map the index of each grader that need not rerun to the index of its previous result.

        Args:
            succeeded: For each previous result, whether it completed without a grader error.
        """
        assert self.case.fingerprint is not None
        if len(succeeded) != len(self._previous_hashes):
            return {}
        previous_indices = {
            input_hash: index
            for index, input_hash in enumerate(self._previous_hashes)
            if input_hash and succeeded[index]
        }
        reusable = {
            index: previous_indices[input_hash]
            for index, input_hash in enumerate(self.case.fingerprint.graders)
            if input_hash in previous_indices
        }
        pending = add_workspace_writers(
            self.case, set(range(len(self.case.stimulus.graders))) - reusable.keys()
        )
        return {index: previous_index for index, previous_index in reusable.items() if index not in pending}

    def get_previous_trial(self, trial: PlannedTrial) -> PreviousTrial | None:
        """Return the previous trial with the index of `trial`, or `None` if it did not run."""
        return self.trials[trial.index] if trial.index < len(self.trials) else None

    def get_run_directory(self, trial: PlannedTrial) -> Path:
        """Return the directory that contains the stored files of `trial`."""
        return self.trials[trial.index].run_directory

    def read_result(self, previous_trial: PreviousTrial) -> TrialResult:
        """Read the complete record of `previous_trial` from the spool."""
        return self._spool.read_result(previous_trial.spool_location)

    def __call__(self, trial: PlannedTrial, run_id: str, run_directory: Path) -> RecordedTrial:
        """Copy the files of `trial` to `run_directory`, and return its record and reusable results."""
        result = build_empty_result(trial, run_id)
        if (previous_trial := self.get_previous_trial(trial)) is None:
            return RecordedTrial(
                replace(result, status="error", error=_NOT_RUN_MESSAGE, error_source="infrastructure"), {}
            )
        previous_result = self.read_result(previous_trial)
        for key in _COPIED_FIELDS:
            setattr(result, key, getattr(previous_result, key))
        if workspace := previous_result.saved_workspace:
            masked_paths = _copy_trial_files(
                workspace, previous_trial.run_directory, run_directory, self._secrets
            )
            result.redacted |= str(run_directory / workspace.patch) in masked_paths
            skills = relocate_skills(workspace.skills, workspace.run_dir, previous_trial.run_directory)
            result.saved_workspace = replace(workspace, run_dir=str(run_directory), skills=skills)
        # `workspace_path` requires a verification, for which another program's record has no digest.
        if previous_result.workspace_path is not None and (
            workspace or is_run_directory(previous_trial.run_directory)
        ):
            result.workspace_path = previous_result.workspace_path
        if result.trajectory is None or previous_trial.succeeded is None:
            if result.status == "success":
                result.status, result.error = "error", "the record has no trajectory to grade."
                result.error_source = "infrastructure"
            return RecordedTrial(result, {})
        current = self._recorded_stimulus or to_recorded_stimulus(self.case.load_row().stimulus)
        if not self.case.rows:
            self._recorded_stimulus = current
        result.trajectory.stimulus = replace(
            result.trajectory.stimulus, graders=current.graders, rubric=current.rubric, tags=current.tags
        )
        details = (previous_result.grade_result and previous_result.grade_result.details) or []
        return RecordedTrial(
            result,
            {
                index: details[previous_index]
                for index, previous_index in self.get_reusable_results(previous_trial.succeeded).items()
            },
        )


def _copy_trial_files(
    workspace: SavedWorkspace, source_run: Path, target_run: Path, secrets: Secrets
) -> list[str]:
    """Copy the files of `workspace` from `source_run` to `target_run`, masking `secrets`.

    Return the paths of the masked copies. `source_run` can be deleted afterwards.
    """
    root = os.path.realpath(source_run)
    source = os.path.dirname(os.path.realpath(os.path.join(root, workspace.patch)))
    # A record may name any path. One that is missing is reported if a grader needs it.
    if source.startswith(root + os.sep) and os.path.isdir(source):
        return _copy_tree(source, str(target_run) + source.removeprefix(root), secrets)
    return []


def _copy_tree(source: str, target: str, secrets: Secrets) -> list[str]:
    """Copy the directory `source` to `target`, and return the paths of masked copies.

    A file that contains any of `secrets` is masked. Other files are hard-linked if possible.
    """
    masked_paths = []
    os.makedirs(target, exist_ok=True)
    for entry in list(os.scandir(source)):
        target_path = os.path.join(target, entry.name)
        if entry.is_dir(follow_symlinks=False):
            masked_paths += _copy_tree(entry.path, target_path, secrets)
        elif entry.is_file(follow_symlinks=False) and not os.path.lexists(target_path):
            with open(entry.path, "rb", buffering=0) as file:
                content = file.read()
            if (masked := secrets.mask_bytes(content)) != content:
                Path(target_path).write_bytes(masked)
                masked_paths.append(target_path)
                continue
            try:
                os.link(entry.path, target_path)
            except OSError:
                # A hard link cannot cross file systems.
                shutil.copyfile(entry.path, target_path)
    return masked_paths
