"""Pins the fixtures of a run across its invocations, so that all its trials have the same inputs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

from transports.errors import Failure
from vally.engine.continuity import (
    discard_grader_verdicts,
    find_graders_with_verdicts,
    pin_judge_identities,
    relocate_records,
    store_settings,
)
from vally.engine.hidden_paths import find_excluded_paths, warn_about_excluded_repositories
from vally.engine.plan import AgentSource, Case, Plan
from vally.engine.planning.fingerprints import (
    IGNORED_DIRECTORIES,
    compute_file_fingerprint,
    list_grader_files,
    list_hashed_files,
)
from vally.engine.run import Run
from vally.engine.storage.manifest import PlanEntry
from vally.engine.storage.run_directory import build_resume_error
from vally.records.results import TrialResult
from vally.spec.environment import Worktree, list_sources
from vally.support.ids import compute_digest
from vally.support.text import format_name_list
from vally.workspaces import git

#: Replaces the hash once `--allow-changed` has admitted trials with different content.
_MIXED_HASH = "mixed"


class _Fixture(NamedTuple):
    #: The name in the spec, which does not change when the project moves.
    title: str
    path: Path
    ref: str | None = None
    is_grading_only: bool = False
    #: The paths that the agent does not receive. `None` means that graders receive the fixture.
    excluded_paths: frozenset[str] | None = None


async def pin_fixtures(run: Run) -> None:
    """Record the fixture hashes, the judges and the settings in the manifest.

    Raises:
        UserError: A reused trial had other fixtures, other grader files or another judge.
    """
    await warn_about_excluded_repositories(run)
    previous = run.directory.previous_manifest
    is_format_2 = previous is not None and previous.format_version == 2
    hasher, changed_titles, mixed_titles, unknown_titles = (
        _FixtureHasher(run),
        list[str](),
        list[str](),
        list[str](),
    )
    for plan, entry in zip(run.plans, run.directory.manifest.plans, strict=True):
        for case in plan.distinct_cases:
            for fixture in _iterate_fixtures(plan, case):
                pinned_hashes, current_hash = (
                    entry.fixtures.setdefault(case.source_name, {}),
                    await hasher.compute_hash(fixture),
                )
                stored_hash = pinned_hashes.get(fixture.title)
                if (
                    is_format_2
                    and stored_hash != current_hash
                    and stored_hash == await hasher.compute_hash(fixture, as_format_2=True)
                ):
                    stored_hash = current_hash
                if (
                    run.directory.is_resumed
                    and stored_hash != current_hash
                    and _is_used_by_stored_trial(run, plan, case, fixture)
                ):
                    if stored_hash is None:
                        unknown_titles.append(fixture.title)
                    else:
                        is_allowed = stored_hash == _MIXED_HASH or run.options.resume.allow_changed
                        (mixed_titles if is_allowed else changed_titles).append(fixture.title)
                        current_hash = _MIXED_HASH
                pinned_hashes[fixture.title] = current_hash
    if changed_titles:
        raise build_resume_error(
            run.directory.path,
            [f"the {title} changed" for title in dict.fromkeys(changed_titles)],
            "--allow-changed continues with trials of both setups.",
        )
    if run.options.should_run_graders:
        for plan, entry in zip(run.plans, run.directory.manifest.plans, strict=True):
            unknown_titles += await _pin_grader_files(run, plan, entry, hasher)
    if mixed_titles:
        names = format_name_list(dict.fromkeys(mixed_titles))
        run.session.warn("fixtures-changed", f"these changed between the trials of this run: {names}.")
    if unknown_titles:
        names = format_name_list(dict.fromkeys(unknown_titles))
        message = f"this run's format does not record whether these changed: {names}."
        run.session.warn("fixtures-unknown", message)
    pin_judge_identities(run)
    relocate_records(run)
    store_settings(run)
    run.directory.save_manifest()


async def _pin_grader_files(run: Run, plan: Plan, entry: PlanEntry, hasher: _FixtureHasher) -> list[str]:
    """Record the hash of each grader's files in `entry`, so that all its verdicts come from one version.

    Return the files of the graders that have verdicts but no stored hash.

    Raises:
        UserError: An edited grader has verdicts, and the options do not allow discarding them.
    """
    mismatched: dict[str, dict[int, tuple[str | None, list[str]]]] = {}
    for case in plan.distinct_cases:
        for index, paths in list_grader_files(case, plan.spec_directory).items():
            pinned_hashes, title = entry.fixtures.setdefault(case.source_name, {}), f"grader {index}"
            # The paths are not hashed, because they change when the project moves.
            hashes = {await hasher.compute_hash(_Fixture(title, Path(path))) for path in paths}
            stored_hash, pinned_hashes[title] = pinned_hashes.get(title), compute_digest(sorted(hashes))[:16]
            if run.directory.is_resumed and stored_hash != pinned_hashes[title]:
                mismatched.setdefault(case.source_name, {})[index] = stored_hash, paths
    unknown_paths, changes = list[str](), list[str]()
    edited_indices: dict[str, list[int]] = {}
    for name, index in sorted(find_graders_with_verdicts(run, plan, mismatched)):
        stored_hash, paths = mismatched[name][index]
        if stored_hash is None:
            unknown_paths += paths
            continue
        edited_indices.setdefault(name, []).append(index)
        files = format_name_list(dict.fromkeys(paths)) or "now missing"
        changes.append(f"{plan.name}: the files of a grader that has verdicts changed ({files})")
    if changes:
        discard_grader_verdicts(run, plan, edited_indices, list(dict.fromkeys(changes)))
    return unknown_paths


def _iterate_fixtures(plan: Plan, case: Case) -> Iterator[_Fixture]:
    if not isinstance(case.source, AgentSource):
        return
    spec_directory, stimulus, environment = plan.agent_directory, case.stimulus, case.environment
    if isinstance(source := environment.git, Worktree):
        yield _Fixture(f"git ref {source.ref} of {source.source}", spec_directory / source.source, source.ref)
    agent_fixture = partial(_Fixture, excluded_paths=find_excluded_paths(plan))
    yield from (
        agent_fixture(f"fixture {name}", spec_directory / name) for name in list_sources(environment.files)
    )
    yield from (agent_fixture(f"attachment {name}", spec_directory / name) for name in stimulus.attachments)
    if environment.skills is None:
        yield from (agent_fixture(f"skill {skill.name}", skill) for skill in case.agent_source.skills)
    yield from (agent_fixture(f"skill {name}", spec_directory / name) for name in environment.skills or ())
    goldens = (stimulus.golden_patch, stimulus.golden_trajectory, stimulus.golden_custom_metrics)
    for name in (
        *list_sources(stimulus.grading_files),
        *(golden.path for golden in goldens if golden and golden.path),
    ):
        yield _Fixture(f"grading file {name}", plan.spec_directory / name, is_grading_only=True)


def _is_used_by_stored_trial(run: Run, plan: Plan, case: Case, fixture: _Fixture) -> bool:
    """Return whether a stored successful result of `case` depends on `fixture`.

    Trials with errors are ignored, because they are rerun.
    """
    cases = (other for other in plan.cases if other.rows is case.rows) if case.rows else [case]
    trials = (trial for other in cases for trial in run.schedule.iterate_trials(plan, other))
    stored_results = (run.directory.index.read_result(trial.number) for trial in trials)
    successes = (result for result in stored_results if result and result.status == "success")
    return any(not fixture.is_grading_only or _has_verdict_on_files(case, result) for result in successes)


def _has_verdict_on_files(case: Case, result: TrialResult) -> bool:
    """Return whether `result` has a valid verdict that depends on grading files.

    Graders with errors are ignored, because they are rerun.
    """
    errored_details = {index: detail for index, detail in enumerate(result.details) if detail.has_error}
    judged_indices = case.graders.judge_graders.keys() - errored_details.keys()
    return bool(
        result.details
        and (
            not errored_details
            or judged_indices
            or "workspace" in case.graders.get_required_evidence(errored_details)
        )
    )


class _FixtureHasher:
    """Hashes fixtures by content, because a fresh checkout has new modification times.

    Hashing costs less than copying the fixtures for one trial.
    """

    def __init__(self, run: Run) -> None:
        self._hashes: dict[tuple[object, ...], str] = {}
        retained_paths = (
            case.output.workspace_path
            for plan in run.plans
            for case in plan.cases
            if case.output.workspace_path
        )
        # Format 2 excluded only these paths, which the run itself writes.
        output_paths = (
            run.directory.path,
            run.directory.path.parent,
            *retained_paths,
            "/dev/stdout",
            "/dev/stderr",
        )
        self._output_paths = {os.path.realpath(str(path)) for path in output_paths}

    async def compute_hash(self, fixture: _Fixture, *, as_format_2: bool = False) -> str:
        if (key := (fixture.path, fixture.ref, fixture.excluded_paths, as_format_2)) not in self._hashes:
            # The trials report why it cannot be read.
            self._hashes[key] = "unreadable"
            with suppress(Failure, OSError, ValueError):
                if fixture.ref:
                    self._hashes[key] = await git.resolve_commit(fixture.path, fixture.ref)
                else:
                    self._hashes[key] = await anyio.to_thread.run_sync(self._hash_path, fixture, as_format_2)
        return self._hashes[key]

    def _hash_path(self, fixture: _Fixture, as_format_2: bool) -> str:
        root = os.path.realpath(fixture.path, strict=True)
        if os.path.isdir(root):
            paths = (
                self._iterate_format_2_paths(root)
                if as_format_2
                else list_hashed_files(root, fixture.excluded_paths)
            )
            lines = [
                f"{path.removeprefix(root)}\0{state}"
                for path in paths
                if (state := _compute_entry_fingerprint(path))
            ]
        else:
            lines = [_compute_entry_fingerprint(root)]
        return compute_digest(os.fsencode("\0".join(sorted(lines))))[:16]

    def _iterate_format_2_paths(self, root: str) -> Iterator[str]:
        """Yield the paths under `root` that format 2 hashed, including specs and grading files."""
        for parent, directories, files in os.walk(root):
            directories[:] = [
                name
                for name in directories
                if name not in IGNORED_DIRECTORIES and f"{parent}/{name}" not in self._output_paths
            ]
            paths = (f"{parent}/{name}" for name in (*directories, *files))
            yield from (path for path in paths if path not in self._output_paths)


def _compute_entry_fingerprint(path: str) -> str:
    """Return the target of the symlink or the content hash of the file at `path`.

    Return "" for any other file type.
    """
    if os.path.islink(path):
        return f"link {os.readlink(path)}"
    return compute_file_fingerprint(path) if os.path.isfile(path) else ""
