"""Decodes each kind of input into a status, an optional trajectory, and the record to write back."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, get_args

import msgspec
from msgspec import Raw, Struct

from vally.engine.streaming.inputs import RecordBatch
from vally.errors import RecordError
from vally.graders.base import Evidence
from vally.records.event_projection import EventFields, TrajectoryDecoder
from vally.records.framing import JsonFrame
from vally.records.kinds import (
    RawFields,
    RecordKind,
    detect_record_kind,
    read_fields,
    read_fields_speculatively,
)
from vally.records.results import ErrorSource, Status
from vally.records.trajectory import RecordedStimulus, Trajectory
from vally.records.transcript import Transcript
from vally.records.unrecorded_events import move_markers_to_trajectory
from vally.spec.model import Stimulus
from vally.support.ids import compute_content_id
from vally.support.json_codec import decode_json, decode_typed_json, encode_json
from vally.support.text import format_name_list, truncate_text

if TYPE_CHECKING:
    from vally.records.atif_model import AtifDocument
    from vally.records.conversations.conversation import Conversation

NULL = Raw(b"null")
_SUCCESS = Raw(b'"success"')
_TRIAL_RESULT = Raw(b'"trial-result"')
_STATUS_DECODER = msgspec.json.Decoder(Status)


class DecodedRecord(Struct, gc=False):
    """The raw fields of a trial's record, with its status and trajectory decoded."""

    fields: RawFields
    status: Status
    trajectory: Trajectory | None = None
    #: Whether the trajectory was converted from another format, and so has no workspace.
    is_converted: bool = False
    #: Whether the record is a complete trial result that was made from a `Conversation`.
    is_conversation: bool = False
    #: Whether secrets had been masked in the input of a converted trajectory.
    has_masked_input: bool = False
    #: The pairs of the source's `field_mapping` that applied to the record.
    matched_fields: Collection[tuple[str, str]] = ()

    @classmethod
    def from_trajectory(cls, trajectory: Trajectory) -> DecodedRecord:
        """Return an ungraded record for a converted `trajectory`, which the caller must encode."""
        fields = {"status": _SUCCESS, "trajectory": NULL, "gradeResult": NULL}
        return cls(fields, "success", trajectory, is_converted=True)

    def get_field(self, key: str) -> Any:
        """Return the decoded field `key`, or None if it is missing."""
        return decode_json(self.fields[key]) if key in self.fields else None

    def set_error(self, message: str, source: ErrorSource = "infrastructure") -> DecodedRecord:
        """Make this record an error of `source` with `message`, and return it."""
        self.status = "error"
        self.fields |= {
            "status": Raw(b'"error"'),
            "error": Raw(encode_json(message)),
            "errorSource": Raw(encode_json(source)),
            "gradeResult": NULL,
        }
        return self


class RecordDecoder:
    """Decodes input values. A converted trajectory belongs to `stimulus_name`, or to one of `stimuli`.

    If `stimuli` is None, the trajectory is named after its own task, and gets the tags and the rubric of
    `shared_stimulus`. The events of a trial record may have only `event_fields`.
    """

    def __init__(
        self,
        stimuli: Mapping[str, Stimulus] | None,
        stimulus_name: str | None = None,
        *,
        reads: Collection[Evidence] = get_args(Evidence),
        event_fields: EventFields | None = None,
        shared_stimulus: Stimulus | None = None,
    ):
        self._shared_stimulus = shared_stimulus
        self._stimuli = stimuli
        self._stimulus_name = stimulus_name
        self._evidence = reads
        self._trajectory_decoder = TrajectoryDecoder(event_fields, reads_events="events" in reads)
        self._get_prompt_index = cache(self._build_prompt_index)

    def decode_record(self, batch: RecordBatch, value: JsonFrame) -> DecodedRecord | None:
        """Decode `value`, or all of `batch` if it is a log.

        Return None for a record of another `type`, such as a run summary.
        """
        if batch.read_error:
            raise RecordError(batch.read_error)
        if batch.source.log_format:
            from vally.records.agent_logs.formats import read_log

            transcript = read_log(batch.source.log_format, batch.values, batch.source.real_path)
            return self._convert_log(transcript, [data for _, data in batch.values])
        data, expected_kind = value[1], batch.source.kind
        if expected_kind == "outcome" and (record := self._try_fast_path(data)):
            return record
        if expected_kind == "ATIF":
            from vally.records.atif import try_decode_atif

            if document := try_decode_atif(data):
                return self._read_atif(document, document.extra)
        if expected_kind in ("conversation", "spans"):
            from vally.engine.streaming.conversations import read_conversation

            conversation = read_conversation(batch.source, data)
            return self._convert_conversation(conversation) if conversation else None
        return self._decode_object(data, expected_kind)

    def _decode_object(self, data: bytes, expected_kind: RecordKind | None) -> DecodedRecord | None:
        fields = read_fields(data)
        kind = detect_record_kind(fields)
        if kind is None:
            if "type" in fields:
                return None
            raise RecordError(
                "this is no trial result, trajectory, ATIF document or session run"
                + (
                    ""
                    if expected_kind
                    else ". For a conversation, add --field messages=NAME or --field output=NAME"
                )
            )
        if kind != expected_kind and {kind, expected_kind} != {"outcome", "trajectory"}:
            raise RecordError(
                f"{kind} after {expected_kind}: kinds of input cannot be mixed. Grade each on its own"
            )
        if kind == "ATIF":
            values = {key: decode_json(raw) for key, raw in fields.items()}
            return self._read_atif(values, values.get("extra"))
        if kind == "session run":
            from vally.records.agent_logs.formats import read_session_run

            return self._convert_log(read_session_run(decode_json(data)), data)
        if kind == "trajectory":
            raw_trajectory = Raw(encode_json(fields))
            fields = {"status": _SUCCESS, "trajectory": raw_trajectory, "gradeResult": NULL}
        return self._decode_fields(fields)

    def _try_fast_path(self, data: bytes) -> DecodedRecord | None:
        """Decode `data` in one pass if it is a successful trial with `trajectory` last.

        Return None for any other record.
        """
        fields = read_fields_speculatively(data)
        if not fields or fields.get("type") != _TRIAL_RESULT or fields.get("status") != _SUCCESS:
            return None
        try:
            return DecodedRecord(fields, "success", self._decode_trajectory(fields["trajectory"], fields))
        except RecordError:
            return None

    def _decode_fields(self, fields: RawFields) -> DecodedRecord:
        key = "status"
        try:
            status, key = decode_typed_json(fields.get(key, NULL), _STATUS_DECODER), "trajectory"
            raw = fields.get(key, NULL)
            has_trajectory = status == "success" and raw != NULL
            return DecodedRecord(fields, status, self._read_trajectory(fields) if has_trajectory else None)
        except RecordError as error:
            raise RecordError(f"{key}: {error}") from None

    def _read_trajectory(self, fields: RawFields) -> Trajectory:
        raw = fields["trajectory"]
        try:
            return self._decode_trajectory(raw, fields)
        except RecordError:
            if not bytes(raw).lstrip().startswith(b"{"):
                raise
        from vally.records.coercion import coerce_trajectory

        return self._trajectory_decoder.decode(coerce_trajectory(raw, self._evidence), needs_all_fields=True)

    def _decode_trajectory(self, raw: Raw, fields: RawFields) -> Trajectory:
        # In a masked record, a mask in any field can make a result undecidable.
        return self._trajectory_decoder.decode(raw, needs_all_fields="redacted" in fields)

    def _read_atif(self, document: dict[str, Any] | AtifDocument, extra: Any) -> DecodedRecord:
        from vally.records.atif import get_first_user_text, read_atif, to_atif_document

        source = {"extra": extra} if extra else {}
        try:
            root = to_atif_document(document)
            record = self._convert_transcript(
                read_atif(root), document, get_first_user_text(root), "spacing", marks_events=False
            )
        except RecordError as error:
            record = DecodedRecord({"status": NULL, "trajectory": NULL}, "error").set_error(str(error))
        if source:
            record.fields = {"source": Raw(encode_json(source))} | record.fields
        return record

    def _convert_log(self, transcript: Transcript, content: object) -> DecodedRecord:
        return self._convert_transcript(transcript, content, transcript.first_prompt, "nothing")

    def _convert_transcript(
        self,
        transcript: Transcript,
        content: object,
        prompt: str | None,
        ignoring: Literal["spacing", "nothing"],
        *,
        marks_events: bool = True,
    ) -> DecodedRecord:
        """Convert `transcript`, which was read from `content`, for the stimulus with `prompt`.

        Without `marks_events`, the trajectory lists the calls whose subagents are missing.
        """
        from vally.engine.streaming.tasks import set_task_from_events

        transcript.session_id = transcript.session_id or compute_content_id(content)
        if self._stimuli is None:
            from vally.records.conversations.conversation import Conversation

            return self._convert_conversation(Conversation(transcript.session_id, transcript))
        stimulus = self._match_stimulus(prompt, ignoring)
        trajectory = transcript.build_trajectory(RecordedStimulus(stimulus.name, stimulus.prompt))
        if self._stimulus_name:
            set_task_from_events(trajectory)
        if not marks_events:
            move_markers_to_trajectory(trajectory)
        return DecodedRecord.from_trajectory(trajectory)

    def _convert_conversation(self, conversation: Conversation) -> DecodedRecord:
        from vally.engine.streaming.conversations import build_fields, build_trajectory

        stimulus = self._shared_stimulus
        if self._stimuli is not None:
            try:
                prompt = conversation.transcript.first_prompt
                stimulus = self._match_stimulus(prompt, "spacing", conversation.task_name)
            except RecordError as error:
                conversation.error = conversation.error or str(error)
        trajectory = build_trajectory(conversation, stimulus, is_named=self._stimuli is not None)
        record = DecodedRecord.from_trajectory(trajectory)
        # The trajectory is the last field, as `_try_fast_path` expects.
        fields = build_fields(conversation, trajectory) | {"gradeResult": NULL}
        record.fields, record.is_conversation = fields | record.fields, True
        record.has_masked_input, record.matched_fields = conversation.is_masked, conversation.matched_fields
        return (
            record.set_error(conversation.error, conversation.error_source) if conversation.error else record
        )

    def _match_stimulus(
        self, prompt: str | None, ignoring: Literal["spacing", "nothing"], task_name: str | None = None
    ) -> Stimulus:
        """Return the stimulus that the user named, else the stimulus with `prompt`.

        `task_name` breaks a tie.
        """
        assert self._stimuli is not None
        if self._stimulus_name:
            return self._stimuli[self._stimulus_name]
        index = self._get_prompt_index(ignoring)
        matches = [] if prompt is None else index.get(_normalize_prompt(prompt, ignoring), [])
        if task_name and task_name in matches:
            matches = [task_name]
        if len(matches) != 1:
            description = "several stimuli" if matches else "no stimulus"
            raise RecordError(
                f"the first prompt, {truncate_text(prompt or '', 60)!r}, is that of {description}. "
                f"Choose with --stimulus: {format_name_list(matches or self._stimuli)}"
            )
        return self._stimuli[matches[0]]

    def _build_prompt_index(self, ignoring: Literal["spacing", "nothing"]) -> dict[str, list[str]]:
        """Map each normalized prompt to the names of the stimuli that have it."""
        index: dict[str, list[str]] = {}
        for name, stimulus in (self._stimuli or {}).items():
            for prompt in {
                _normalize_prompt(text, ignoring) for text in (stimulus.prompt, stimulus.prompts[0])
            }:
                index.setdefault(prompt, []).append(name)
        return index


def _normalize_prompt(prompt: str, ignoring: Literal["spacing", "nothing"]) -> str:
    return " ".join(prompt.split()) if ignoring == "spacing" else prompt
