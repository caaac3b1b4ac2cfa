"""Keeps a run consistent across resumes: its settings, its verdicts and the paths in its records."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from vally.engine.masking import find_case_secrets
from vally.engine.plan import Case, Plan
from vally.engine.planning.fingerprints import add_workspace_readers, add_workspace_writers
from vally.engine.run import FinishedTrial, Run
from vally.engine.storage.journal_index import ExecutedEntry, GradedEntry
from vally.engine.storage.manifest import relocate_path
from vally.engine.storage.run_directory import build_resume_error
from vally.records.results import TrialResult
from vally.support.ids import compute_digest

_DISCARDED_VERDICT_MESSAGE = (
    "the verdict was discarded, because {} changed. Resume the run to grade the trial again."
)


def store_settings(run: Run) -> None:
    """Store the command's settings, without secrets, in the manifest of `run`.

    The specs' secrets must already be registered with the session.
    """
    services, previous = run.session.services, run.directory.previous_manifest
    secret_values = {value for plan in run.plans for value in find_case_secrets(plan.cases)}
    settings = run.directory.settings.omit_secrets(services.secrets, secret_values)
    if services.backend.name != "local":
        settings.backend = services.backend.name
    elif previous:
        # A confined agent's files stay confined in later commands, even after one with --backend local.
        settings.backend = previous.settings.backend
        settings.backend_args = previous.settings.backend_args if previous.is_signed else []
    else:
        settings.backend = None
    run.directory.manifest.settings = settings


def pin_judge_identities(run: Run) -> None:
    """Record the identity of each plan's judge, so that all the verdicts of a plan come from one judge.

    Raises:
        UserError: The run has verdicts of another judge, and the options do not allow discarding them.
    """
    if not run.options.should_run_graders:
        return
    for plan, entry in zip(run.plans, run.directory.manifest.plans, strict=True):
        if plan.judge is None:
            continue
        judge_hash = compute_digest(plan.judge.identity)[:16]
        if entry.judge != judge_hash and any(
            _list_verdict_indices(result, trial.case.graders.judge_graders)
            for trial, result in _read_stored_results(run, plan)
        ):
            if entry.judge is None:
                message = (
                    f"{plan.name}: this run's format does not record whether the judge's endpoint changed."
                )
                run.session.warn("judge-unknown", message)
            elif _can_discard_verdicts(run):
                _discard_verdicts(run, plan, "the judge", lambda case: case.graders.judge_graders)
            else:
                raise build_resume_error(
                    run.directory.path,
                    [f"{plan.name}: the judge model, reasoning effort or endpoint changed"],
                    "--allow-changed keeps the trials, and has the new judge grade all of them.",
                )
        entry.judge = judge_hash


def find_graders_with_verdicts(
    run: Run, plan: Plan, indices: Mapping[str, Collection[int]]
) -> set[tuple[str, int]]:
    """Return the stimulus name and index of each grader in `indices` that has a stored verdict."""
    return {
        (trial.case.source_name, index)
        for trial, result in (_read_stored_results(run, plan) if indices else ())
        for index in _list_verdict_indices(result, indices.get(trial.case.source_name, ()))
    }


def discard_grader_verdicts(
    run: Run, plan: Plan, indices: Mapping[str, Collection[int]], changes: list[str]
) -> None:
    """Discard the verdicts of edited graders, and of the graders that share workspace files with them.

    Args:
        run: The resumed run.
        plan: The plan of the graders.
        indices: The indices of the edited graders, by stimulus name.
        changes: A description of each edit.

    Raises:
        UserError: The options do not allow discarding verdicts.
    """
    if not _can_discard_verdicts(run):
        alternative = "--allow-changed keeps the trials, and has the new code grade all of them."
        raise build_resume_error(run.directory.path, changes, alternative)

    def select_indices(case: Case) -> set[int]:
        return add_workspace_writers(case, add_workspace_readers(case, indices.get(case.source_name, ())))

    _discard_verdicts(run, plan, "a grader", select_indices)


def _can_discard_verdicts(run: Run) -> bool:
    options = run.options.resume
    return options.allow_changed or (
        options.stage == "grade" and options.repeats_stage and not options.test_ids
    )


def _read_stored_results(run: Run, plan: Plan) -> Iterable[FinishedTrial]:
    return run.read_results(plan) if run.directory.index else ()


def _list_verdict_indices(result: TrialResult, indices: Collection[int]) -> list[int]:
    """Return the members of `indices` at which `result` has a verdict and not an error."""
    return [index for index, detail in enumerate(result.details) if index in indices and not detail.has_error]


def _discard_verdicts(
    run: Run, plan: Plan, cause: str, select_indices: Callable[[Case], Collection[int]]
) -> None:
    """Journal errors in place of the verdicts of `plan` at `select_indices`, so that those graders rerun."""
    for trial, result in _read_stored_results(run, plan):
        details = list(result.details)
        indices = _list_verdict_indices(result, select_indices(trial.case))
        for index in indices:
            details[index] = replace(
                details[index],
                status="error",
                passed=False,
                score=0,
                evidence=_DISCARDED_VERDICT_MESSAGE.format(cause),
                details=None,
            )
        if indices and result.grade_result:
            grade = replace(result.grade_result, status="error", passed=False, score=0, details=details)
            run.directory.append_entry(GradedEntry(trial.number, grade))


def relocate_records(run: Run) -> None:
    """Journal an updated copy of each record of `run` that has outdated project paths.

    Readers group records by `eval_file_path`, so it must be equal in all records of one eval.
    """
    previous, run_directory = run.directory.previous_manifest, run.directory.path
    if previous is None:
        return
    spec_paths = [entry.eval_file_path for entry in run.directory.manifest.plans]
    if previous.directory == str(run_directory) and spec_paths == [
        entry.eval_file_path for entry in previous.plans
    ]:
        return
    for plan in run.plans:
        for trial, result in run.read_results(plan):
            relocated = replace(result, item_id=trial.id, eval_file_path=str(plan.path))
            if workspace := result.saved_workspace:
                skills = relocate_skills(workspace.skills, workspace.run_dir, run_directory)
                relocated.saved_workspace = replace(workspace, run_dir=str(run_directory), skills=skills)
            if relocated != result:
                run.directory.append_entry(ExecutedEntry(trial.number, relocated))


def relocate_skills(skills: list[str], stored_directory: str, run_directory: Path) -> list[str]:
    """Return the current paths of `skills`, which were stored while the run was at `stored_directory`."""
    return [str(relocate_path(skill, stored_directory, run_directory)) for skill in skills]
