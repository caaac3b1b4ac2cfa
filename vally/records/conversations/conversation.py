"""The result of every reader in this package, and the selection of its id and tags."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from vally.errors import RecordError, UserError
from vally.records.message_formats import Message
from vally.records.message_lists import UNKNOWN_TOOL_NAME, add_messages
from vally.records.metrics import find_last_answer
from vally.records.results import ErrorSource
from vally.records.trajectory import Event
from vally.records.transcript import Transcript
from vally.support.json_codec import normalize_number, to_text
from vally.support.json_paths import JsonPathError, search_json_path

type RecordTags = dict[str, str | list[str]]


class FieldMapping(Struct, frozen=True):
    """The location of each value in a record: a field's name, or else a JMESPath expression."""

    input: str | None = None
    output: str | None = None
    messages: str | None = None
    id: str | None = None
    tags: tuple[str, ...] = ()

    @classmethod
    def from_pairs(cls, pairs: Sequence[tuple[str, str]], option_name: str = "--field") -> FieldMapping:
        """Build the mapping from the key and path `pairs`. Only `tags` may have several paths."""
        paths: dict[str, Any] = {"tags": tuple(path for key, path in pairs if key == "tags")}
        for key, path in pairs:
            if key not in cls.__struct_fields__:
                raise UserError(
                    f"{option_name}: {key!r} is unknown. Use one of: {', '.join(cls.__struct_fields__)}."
                )
            if not path or (key != "tags" and paths.setdefault(key, path) != path):
                raise UserError(f"{option_name}: give {key} one field, as in {key}=NAME.")
        if "input" in paths and "messages" in paths:
            raise UserError(f"{option_name}: the messages include the input. Remove input=.")
        return cls(**paths)

    def list_pairs(self) -> list[tuple[str, str]]:
        """Return each key with its path, as `from_pairs` takes them."""
        paths = {"input": self.input, "output": self.output, "messages": self.messages, "id": self.id}
        return [(key, path) for key, path in paths.items() if path] + [("tags", path) for path in self.tags]


class Conversation(Struct):
    """One record of another program."""

    id: str
    transcript: Transcript
    #: The fields of the record that are not in `transcript`.
    source: dict[str, Any] = {}
    tags: RecordTags = {}
    #: A name that the attempts at one task share, if the record has one.
    task_name: str | None = None
    #: The model, if the whole input was run with one.
    model: str | None = None
    #: Why the conversation cannot be graded.
    error: str | None = None
    error_source: ErrorSource = "infrastructure"
    #: Whether secrets were masked before the record was written.
    is_masked: bool = False
    #: The pairs of the `FieldMapping` that applied to the record, or that `error` reports.
    matched_fields: set[tuple[str, str]] = set()

    def set_error(self, message: str, source: ErrorSource = "infrastructure") -> None:
        """Set `error` and `error_source`."""
        self.error, self.error_source = message, source

    def apply_mapping(self, fields: dict[str, Any], mapping: FieldMapping) -> None:
        """Set the id and add the tags that `mapping` selects from `fields`."""
        if mapping.id:
            if not (record_id := format_value(select_field(fields, mapping.id))):
                raise RecordError(f"the record has no value at {mapping.id!r}. Correct --field id=PATH")
            self.id = self.task_name = record_id
            self.matched_fields.add(("id", mapping.id))
        for path in mapping.tags:
            key = path if path in fields else path.rpartition(".")[2].strip('"')
            self.tags |= (tags := convert_to_tags(key, select_field(fields, path)))
            if tags or path in fields:
                self.matched_fields.add(("tags", path))


def select_field(fields: dict[str, Any], path: str) -> Any:
    """Return the field named `path`, else the value of the JMESPath expression `path`, else None."""
    if path in fields:
        return fields[path]
    try:
        return search_json_path(path, fields)
    except JsonPathError:
        # A column's name, such as `User question`, need not be a valid expression.
        return None


def format_value(value: Any) -> str:
    """Return an id or a tag's `value` as text, so that 7, 7.0 and "7" are equal."""
    return to_text(normalize_number(value)).strip()


def convert_to_tags(key: str, value: Any) -> RecordTags:
    """Return the tag `key` with `value`, or a tag for each item if `value` is a mapping."""
    tags: RecordTags = {}
    for name, item in (value if isinstance(value, dict) else {key: value}).items():
        if (
            text := list(filter(None, map(format_value, item)))
            if isinstance(item, list)
            else format_value(item)
        ):
            tags[name] = text
    return tags


def find_final_answer(events: Sequence[Event]) -> str:
    """Return the answer in the last turn with a response. Previous turns answer different prompts."""
    responses = (event for event in reversed(events) if event.type == "turn_start")
    last_turn = next((event.turn for event in responses), None)
    return find_last_answer([event for event in events if event.turn == last_turn])


def build_system_message(text: str) -> Message:
    """Return the system prompt `text` as the same event that an ATIF system step produces."""
    return Message("tool", [Event("custom", {"message": text, "source": "system"})])


def record_messages(
    transcript: Transcript, messages: Iterable[Message], timestamp: str | None = None
) -> None:
    """Append `messages` to `transcript`.

    Unless `messages` contain activation events, each call of a tool named `skill` counts as a skill
    activation, as in ATIF. A result without its call shows that calls were removed, so the tool calls are
    then unknown.
    """
    messages = list(messages)
    has_activations = "skill_activation" in [event.type for item in messages for event in item.events]
    for message in () if has_activations else messages:
        for event in message.events[:]:
            if event.type == "tool_call" and event.get_text("toolName").lower() == "skill":
                arguments = event.get("arguments")
                if isinstance(arguments, dict) and isinstance(name := arguments.get("skill"), str):
                    message.events.append(Event("skill_activation", {"name": name, "path": ""}))
    event_count = len(transcript.events)
    add_messages(transcript, messages, timestamp)
    transcript.answer_only |= any(
        event.type == "tool_result" and event.get("toolName") == UNKNOWN_TOOL_NAME
        for event in transcript.events[event_count:]
    )
