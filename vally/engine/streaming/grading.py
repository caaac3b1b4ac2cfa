"""Grades recorded trials against a spec, one input value at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import msgspec
from msgspec import Raw, Struct

from vally.engine.grading import grade_submission
from vally.engine.masking import find_case_secrets
from vally.engine.plan import Case
from vally.engine.session import Session
from vally.engine.streaming.confinement import find_enclosing_run, require_stored_backend
from vally.engine.streaming.inputs import InputSource, RecordBatch
from vally.engine.streaming.outcomes import NULL, DecodedRecord, RecordDecoder
from vally.engine.streaming.redaction import has_known_secret, mask_converted_fields, mask_fields
from vally.errors import RecordError
from vally.graders.base import Submission
from vally.graders.registry import BUILTIN_GRADERS
from vally.judges.judge import Judge
from vally.models.batching import GRADING_PASS
from vally.records.completion import CompletionEvidence
from vally.records.event_projection import EventFields, merge_event_fields
from vally.records.framing import JsonFrame
from vally.records.kinds import RawFields, read_fields
from vally.records.results import (
    Grade,
    GraderResult,
    SavedWorkspace,
    Verdict,
    compute_verdict,
    resolve_threshold,
)
from vally.records.trajectory import Trajectory
from vally.spec.load import SpecFile
from vally.spec.model import Stimulus
from vally.support.ids import generate_id, is_in_sample
from vally.support.json_codec import decode_typed_json, encode_json, get_nested_value
from vally.support.text import format_name_list, suggest_name

if TYPE_CHECKING:
    from vally.workspaces.workspace import WorkspaceManager

#: Each pair of a field mapping, with True if it applied to a record and False if it did not.
type FieldMatches = set[tuple[tuple[str, str], bool]]

_GRADE_DECODER = msgspec.json.Decoder(Grade | None)
_SAVED_WORKSPACE_DECODER = msgspec.json.Decoder(SavedWorkspace)
# A suggestion compares the name with every stimulus, for each record.
_MAX_STIMULI_FOR_SUGGESTION = 20
_JSON_NAMES = {field.name: field.encode_name for field in msgspec.structs.fields(Trajectory)}


class GradeOptions(Struct, frozen=True):
    """The options of `RecordGrader`."""

    #: The stimulus of trajectories that are converted from another format.
    stimulus: str | None = None
    #: Maps a flag to the fields that it sets on every `Trajectory`.
    overrides: Mapping[str, Mapping[str, Any]] = {}
    run_directory: Path | None = None
    run_id: str | None = None
    #: Whether the user named a backend, which overrides a run's stored backend.
    overrides_backend: bool = False
    #: Whether `GradedRecord.fields` is output. If not, the input is not searched for secrets.
    outputs_records: bool = True
    #: Whether the judge requests are only estimated, which needs no key and opens no batch.
    is_dry_run: bool = False
    #: The fraction of the records to grade, selected by a hash of their ids.
    sample_rate: float | None = None
    #: Whether the records are stored as a run, so that each needs all the fields of a trial result.
    stores_run: bool = False


class GradedRecord(Struct, gc=False):
    """The result for one input value. Without `fields` it is an input error, and no record is written."""

    title: str
    verdict: Verdict
    fields: RawFields | None = None
    grade: GraderResult | None = None
    threshold: float | None = None
    note: str | None = None
    #: Whether graders ran, as opposed to a record that was passed through or rejected.
    has_new_grade: bool = False
    #: The record's tags, or None if the report has no rates for this kind of record.
    tags: Mapping[str, Any] | None = None


class _LoadedStimuli(Mapping[str, Stimulus]):
    """The stimulus of each case, by name. A row of a data set is loaded when it is read."""

    def __init__(self, cases: Mapping[str, Case]) -> None:
        self._cases = cases

    def __getitem__(self, name: str) -> Stimulus:
        return self._cases[name].load_row().stimulus

    def __iter__(self) -> Iterator[str]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)


class RecordGrader:
    """Grades input values against the cases of one spec."""

    def __init__(
        self,
        session: Session,
        cases: list[Case],
        file: SpecFile,
        judge: Judge | None,
        options: GradeOptions,
    ) -> None:
        self.cases = {case.stimulus.name: case for case in cases}
        self.required_evidence = {evidence for case in cases for evidence in case.graders.reads}
        self.needs_event_loop = any(case.graders.waits for case in cases)
        is_builtin = all(entry.type in BUILTIN_GRADERS for case in cases for entry in case.stimulus.graders)
        self._has_pure_graders = is_builtin and not self.needs_event_loop
        #: Whether no record can have a workspace that must be rebuilt first.
        self.is_always_pure = self._has_pure_graders and "workspace" not in self.required_evidence
        #: Rebuilds the workspaces that no longer exist.
        self.workspaces: WorkspaceManager | None = None
        self.warn = session.warn
        #: The function that grades a submission. A dry run replaces it, so that no grader runs.
        self.grade_submission = grade_submission
        self.completion = CompletionEvidence()
        self.field_matches: FieldMatches = set()
        self._require_stored_backend = cache(partial(require_stored_backend, session.services.backend))
        self._session = session
        self._spec_directory = file.path.parent
        #: The case of every record, if the spec has no stimuli.
        self._shared_case = None if file.has_stimuli else cases[0]
        self.judge = judge
        self.options = options
        self._field_overrides = {
            name: value for change in options.overrides.values() for name, value in change.items()
        }
        self.run_id = options.run_id or generate_id()
        self._run_id = Raw(encode_json(self.run_id))
        self._eval_fields = read_fields(
            encode_json({"runId": self.run_id, "evalName": file.spec.name, "evalFilePath": str(file.path)})
        )
        #: An event for each converted record that is being graded, by id. It is set when grading ends.
        self._grading_events: dict[str, anyio.Event] = {}
        self._working_directory = Path.cwd()
        self._trajectory_count = 0
        self._reader = RecordDecoder(
            None if self._shared_case else _LoadedStimuli(self.cases),
            options.stimulus,
            reads=self.required_evidence,
            event_fields=self._get_event_fields(cases),
            shared_stimulus=self._shared_case.stimulus if self._shared_case else None,
        )
        self._secrets = session.services.secrets
        self._secrets.add(find_case_secrets(cases))
        self._has_secret_in_flags = has_known_secret([encode_json(self._field_overrides)], self._secrets)
        self._scanned_batch: RecordBatch | None = None
        self._has_secret_in_batch = False

    def _get_event_fields(self, cases: list[Case]) -> EventFields | None:
        """Return the event fields to decode, or None if a plugin, a judge or a process may read any field."""
        # The graders of a data set's row are known only when the row is loaded.
        if not self._has_pure_graders or any(case.rows for case in cases):
            return None
        # `apply_recorded_task` reads the prompts.
        prompt_fields = {"user_message": ("content",)} if self._shared_case else {}
        return merge_event_fields([prompt_fields, *(case.graders.get_event_fields() for case in cases)])

    def has_case(self, stimulus_name: str) -> bool:
        """Return whether the spec has a case for the records of `stimulus_name`."""
        return self._shared_case is not None or stimulus_name in self.cases

    def is_pure(self, batch: RecordBatch) -> bool:
        """Return whether grading `batch` needs no event loop and has no side effects, so it can be forked."""
        if not self._has_pure_graders:
            return False
        return self.is_always_pure or not any(
            b'"savedWorkspace"' in data or b'"workspacePath"' in data for _, data in batch.values
        )

    async def grade_frame(self, batch: RecordBatch, value: JsonFrame) -> GradedRecord | None:
        """Grade one `value` of `batch`. Return None if it is skipped, such as a run summary."""
        try:
            if (record := self._reader.decode_record(batch, value)) is None:
                self._skip_frame(batch, value)
                return None
            if mapping := batch.source.field_mapping:
                self.field_matches |= {(pair, pair in record.matched_fields) for pair in mapping.list_pairs()}
            if "savedWorkspace" in record.fields:
                self.completion.add_saved_workspace(record.fields["savedWorkspace"])
            if self.options.sample_rate and not _is_sampled(record, self.options.sample_rate):
                return None
            if record.is_converted and self.needs_event_loop:
                graded = await self._grade_after_duplicates(record, batch.source)
            else:
                graded = await self._grade_record(record, batch.source)
        except RecordError as error:
            return GradedRecord(batch.format_location(value), "error", note=str(error))
        graded.title = graded.title or str(record.get_field("stimulus") or batch.format_location(value))
        if record.is_conversation or self._shared_case or self.options.stores_run:
            self._complete_record(record, graded)
        if self.options.run_id or "runId" not in record.fields:
            record.fields["runId"] = self._run_id
        if graded.note:
            graded.note = self._secrets.mask(graded.note)
        if self.options.outputs_records:
            self._mask_record(record, batch)
        return graded

    def _mask_record(self, record: DecodedRecord, batch: RecordBatch) -> None:
        """Mask the fields of `record`. A converted trajectory that no grader received is encoded first."""
        if record.is_converted:
            is_encoded = record.fields["trajectory"] is not NULL
            if not is_encoded:
                record.fields["trajectory"] = Raw(encode_json(record.trajectory))
            mask_converted_fields(record.fields, self._secrets, includes_trajectory=not is_encoded)
        elif self._has_secret_in(batch):
            mask_fields(record.fields, self._secrets)

    def _skip_frame(self, batch: RecordBatch, value: JsonFrame) -> None:
        if batch.source.kind == "spans":
            self.warn("traces-skipped", "traces without a GenAI or OpenInference span are skipped.")
        else:
            self.completion.add_record(value[1], batch.source.results_directory)

    async def _grade_after_duplicates(self, record: DecodedRecord, source: InputSource) -> GradedRecord:
        """Grade `record` once no record with its id is in progress, so that a repeat hits the judge cache."""
        assert record.trajectory is not None
        record_id = record.trajectory.id
        while event := self._grading_events.get(record_id):
            await event.wait()
        self._grading_events[record_id] = anyio.Event()
        try:
            return await self._grade_record(record, source)
        finally:
            self._grading_events.pop(record_id).set()

    def _complete_record(self, record: DecodedRecord, graded: GradedRecord) -> None:
        """Set the title and the tags of `graded`, and add the trial result fields that `record` lacks."""
        trajectory, fields = record.trajectory, record.fields
        if record.is_conversation or self._shared_case:
            tags = (
                trajectory.stimulus.tags
                if trajectory
                else get_nested_value(record.get_field("trajectory"), "stimulus", "tags")
            )
            graded.tags = tags if isinstance(tags, dict) else {}
        if record.is_conversation:
            graded.title = record.get_field("itemId")
        elif not self.options.stores_run:
            return
        defaults = {"itemId": trajectory.id if trajectory else graded.title, "stimulus": graded.title}
        defaults |= {"type": "trial-result", "variant": "main"}
        header = {key: Raw(encode_json(value)) for key, value in defaults.items() if key not in fields}
        graded.fields = record.fields = (
            {"type": NULL} | self._eval_fields | {"durationMs": Raw(b"0")} | header | fields
        )

    def _has_secret_in(self, batch: RecordBatch) -> bool:
        """Search `batch` for secrets once, which costs less than a search of each record."""
        if batch is not self._scanned_batch:
            self._scanned_batch, documents = batch, [data for _, data in batch.values]
            self._has_secret_in_batch = self._has_secret_in_flags or has_known_secret(
                documents, self._secrets
            )
        return self._has_secret_in_batch

    def report_unmatched_fields(self) -> None:
        """Warn of each pair of a field mapping that applied to no record of the whole input."""
        for (key, path), _ in () if self._session.shutdown.reason else sorted(self.field_matches):
            if ((key, path), True) not in self.field_matches:
                message = (
                    f"--field {key}={path} applies to no record. Correct the path, or remove it if the input "
                    "is trial records, ATIF or an agent's log."
                )
                self._session.warn("field-unmatched", message)

    def find_unfinished_reason(self, sources: Sequence[InputSource]) -> str | None:
        """Return the reason why the runs read from `sources` are unfinished, or None."""
        directories = [self.options.run_directory, *(source.results_directory for source in sources)]
        self.completion.reasons.update(*(source.unfinished_reasons for source in sources))
        self.completion.run_directories.update(map(str, filter(None, directories)))
        if not self.completion.reasons and not self.completion.run_directories:
            return None
        from vally.engine.storage.reading import explain_unfinished_runs

        return explain_unfinished_runs(self.completion)

    async def _grade_record(self, record: DecodedRecord, source: InputSource) -> GradedRecord:
        fields, trajectory = record.fields, record.trajectory
        if record.status != "success":
            note = record.get_field("error") or record.get_field("skipReason")
            return GradedRecord(
                "", compute_verdict(record.status, None, None), fields, note=note and str(note)
            )
        if trajectory is None:
            if (previous_grade := decode_typed_json(fields.get("gradeResult", NULL), _GRADE_DECODER)) is None:
                raise RecordError("the status is success, but there is neither a trajectory nor a grade")
            threshold = next(iter(self.cases.values())).trials.threshold
            return GradedRecord(
                "", compute_verdict("success", previous_grade, threshold), fields, previous_grade, threshold
            )
        name = trajectory.stimulus.name
        if (case := self._shared_case or self.cases.get(name)) is None:
            is_small_spec = len(self.cases) <= _MAX_STIMULI_FOR_SUGGESTION
            fix = (
                suggest_name(name, self.cases)
                if is_small_spec
                else f"It has {format_name_list(self.cases, 3)}."
            )
            message = f"the spec has no stimulus {name!r}. {fix}"
            return GradedRecord(name, "error", record.set_error(message).fields, note=message)
        if case.rows:
            from vally.datasets.recorded_rows import explain_row_mismatch

            case = case.load_row()
            # A converted record was assigned to its row by its prompt, or by the user.
            if not record.is_converted and (
                mismatch := explain_row_mismatch(trajectory.stimulus, case.stimulus)
            ):
                return GradedRecord(name, "error", record.set_error(mismatch).fields, note=mismatch)
        self._apply_overrides(record, trajectory, case)
        if not case.stimulus.graders:
            self.warn("no-graders", f"{name!r} has no graders, so it gets no grade.")
            fields["gradeResult"] = NULL
            return GradedRecord(name, "ungraded", fields)
        grade = await self._run_graders(record, trajectory, case, source)
        grade.stimulus_name = name
        if record.is_conversation or self.options.stores_run:
            # The reader of such a record may have no run summary that gives the eval's threshold.
            grade.threshold = resolve_threshold(grade, case.trials.threshold)
        fields["gradeResult"] = Raw(encode_json(grade))
        verdict = compute_verdict("success", grade, case.trials.threshold)
        return GradedRecord(name, verdict, fields, grade, case.trials.threshold, None, True)

    def _apply_overrides(self, record: DecodedRecord, trajectory: Trajectory, case: Case) -> None:
        """Apply the field overrides to `trajectory` and to the raw JSON in `record`."""
        overrides = self._field_overrides
        if "work_dir" not in overrides and (record.is_converted or not trajectory.work_dir):
            trajectory.work_dir = trajectory.work_dir or str(self._working_directory)
            if "workspace" in case.graders.reads:
                self.warn(
                    "workspace-assumed",
                    f"files are graded in {trajectory.work_dir}. "
                    "Name the agent's directory with --workspace.",
                )
        if not overrides and not record.is_converted:
            return
        if not ((grading_pass := GRADING_PASS.get()) and grading_pass.is_repeated):
            self._trajectory_count += 1
        if self._trajectory_count == 2:
            for flag in self.options.overrides:
                self.warn(
                    "one-for-all", f"{flag} applies to every trajectory of the input, and there are several."
                )
        for name, value in overrides.items():
            setattr(trajectory, name, value)
        if not record.is_converted:
            raw_overrides = {_JSON_NAMES[name]: Raw(encode_json(value)) for name, value in overrides.items()}
            trajectory_fields = read_fields(bytes(record.fields["trajectory"])) | raw_overrides
            record.fields["trajectory"] = Raw(encode_json(trajectory_fields))
        elif self.options.outputs_records:
            masked = self._secrets.mask_json(data := encode_json(trajectory))
            record.fields["trajectory"] = Raw(masked)
            if masked != data:
                record.fields["redacted"] = Raw(b"true")

    async def _run_graders(
        self, record: DecodedRecord, trajectory: Trajectory, case: Case, source: InputSource
    ) -> Grade:
        run_directory, evidence = self.options.run_directory or source.run_directory, case.graders.reads
        saved_workspace = None
        if "savedWorkspace" in record.fields and ("workspace" in evidence or "diff" in evidence):
            saved_workspace = decode_typed_json(record.fields["savedWorkspace"], _SAVED_WORKSPACE_DECODER)
            run_directory = run_directory or (
                Path(saved_workspace.run_dir) if os.path.isdir(saved_workspace.run_dir) else None
            )
        if (
            run_directory
            and case.graders.waits
            and "workspace" in evidence
            and not self.options.overrides_backend
        ):
            self._require_stored_backend(run_directory)
        backend, stimulus = self._session.services.backend, case.stimulus
        if case.graders.waits or self._shared_case:
            from vally.engine.streaming.tasks import apply_recorded_task

            stimulus = apply_recorded_task(stimulus, trajectory, is_converted=record.is_converted)
        submission = Submission(
            trajectory,
            stimulus,
            self._spec_directory,
            run_directory or self._working_directory,
            backend,
            self.judge,
        )
        # A converted trajectory is masked only in the output.
        submission.is_masked = (
            record.has_masked_input if record.is_converted else record.get_field("redacted") is True
        )
        submission.patch_path = saved_workspace.patch if saved_workspace else None
        # The `workDir` of another program's record cannot be verified, so it is used as it is.
        is_retained = "workspacePath" in record.fields and bool(
            saved_workspace
            or ("workspace" in evidence and run_directory and find_enclosing_run(run_directory))
        )
        if not ((saved_workspace or is_retained) and self.workspaces) or "work_dir" in self._field_overrides:
            scan_formats = record.is_converted or not evidence.isdisjoint(("workspace", "diff", "artifacts"))
            return await self.grade_submission(self._session, case, submission, scan_formats=scan_formats)
        if saved_workspace:
            from vally.engine.continuity import relocate_skills

            saved_workspace.skills = relocate_skills(
                saved_workspace.skills, saved_workspace.run_dir, submission.run_dir
            )
            saved_workspace.run_dir = str(submission.run_dir)
        return await self.grade_submission(
            self._session,
            case,
            submission,
            saved_workspace=saved_workspace,
            is_retained=is_retained,
            workspaces=self.workspaces,
        )


def _is_sampled(record: DecodedRecord, rate: float) -> bool:
    """Return whether `record` is in the sample.

    A record without an id is an error, and is always included.
    """
    record_id = record.get_field("itemId") or (record.trajectory and record.trajectory.id)
    return not record_id or is_in_sample(str(record_id), rate)
