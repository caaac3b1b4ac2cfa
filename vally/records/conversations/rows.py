"""Reads a message list, or a row with an input and an output."""

from collections.abc import Collection
from typing import Any

from vally.errors import RecordError
from vally.records.conversations.conversation import (
    Conversation,
    FieldMapping,
    build_system_message,
    convert_to_tags,
    find_final_answer,
    format_value,
    record_messages,
    select_field,
)
from vally.records.message_formats import Message, is_message_list, parse_messages, parse_usage
from vally.records.metrics import compute_metrics
from vally.records.trajectory import Event
from vally.records.transcript import Transcript
from vally.support.ids import compute_content_id
from vally.support.json_codec import decode_json, get_nested_value, to_text
from vally.support.text import format_name_list

_INPUT_NAMES = ("input", "prompt", "question")
# `answer` is omitted, because in most data sets it is the reference answer.
_OUTPUT_NAMES = ("output", "response", "completion")
#: The fields in which a log lists the tool calls that its messages omit.
_CALL_LIST_NAMES = ("tool_calls", "toolCalls", "tools_called", "intermediate_steps")
_SYSTEM_ROLES = ("system", "developer")


def is_conversation(field_names: Collection[str]) -> bool:
    """Return whether a record with `field_names` can be read without a mapping."""
    return _find_name(field_names, ("messages",)) is not None or all(
        _find_name(field_names, names) for names in (_INPUT_NAMES, _OUTPUT_NAMES)
    )


def is_record_array(value: Any, mapping: FieldMapping | None) -> bool:
    """Return whether `value` is an array of conversations, not a single message list."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and "role" not in first:
        return is_conversation(first) or bool(mapping and (mapping.output or mapping.messages))
    return is_message_list(first)


def read_row(value: Any, mapping: FieldMapping) -> Conversation:
    """Convert `value`, a message list or an object. Raise `RecordError` if it is not a conversation."""
    fields = {"messages": value} if isinstance(value, list) else value
    if not isinstance(fields, dict):
        raise RecordError("the record is neither an object nor a list of messages")
    record_id = format_value(fields.get(_find_name(fields, ("id",)) or "id"))
    transcript = Transcript("stored", model=to_text(fields.get("model")) or "unknown")
    conversation = Conversation(record_id or compute_content_id(value), transcript, fields)
    conversation.task_name = record_id or None
    conversation.tags = convert_to_tags("tags", fields.get("tags"))
    conversation.apply_mapping(fields, mapping)
    conversation.matched_fields.update(pair for pair in mapping.list_pairs() if pair[0] != "tags")
    input_path, output_path = _find_content_paths(fields, mapping)
    try:
        _record_content(transcript, fields, input_path, output_path)
    except RecordError as error:
        conversation.set_error(str(error))
    else:
        conversation.source = {
            key: item for key, item in fields.items() if key not in (input_path, output_path)
        }
    return conversation


def _find_name(field_names: Collection[str], candidates: tuple[str, ...]) -> str | None:
    """Return the name in `field_names` of the first of `candidates` that matches, ignoring case."""
    names = {name.casefold(): name for name in field_names}
    return next((names[candidate] for candidate in candidates if candidate in names), None)


def _find_messages_name(fields: dict[str, Any]) -> str | None:
    """Return the name of the `messages` field, unless its value is not a message list."""
    value = fields.get(name := _find_name(fields, ("messages",)) or "")
    return name if isinstance(value, list) or (isinstance(value, str) and value.lstrip()[:1] == "[") else None


def _find_output_name(fields: dict[str, Any], messages_name: str | None) -> str | None:
    """Return the name of the field with the answer. Raise `RecordError` if it is ambiguous.

    If the messages already end in an answer, such a field holds a reference answer or a status.
    """
    names = [name for name in fields if name.casefold() in _OUTPUT_NAMES]
    if not names or (messages_name and _has_final_answer(fields[messages_name])):
        return None
    first_name, *other_names = [name for name in names if fields[name] is not None] or names
    if other_name := next((name for name in other_names if fields[name] != fields[first_name]), None):
        raise RecordError(
            f"both {first_name!r} and {other_name!r} could be the answer. Name it with --field output=NAME"
        )
    return first_name


def _has_final_answer(value: Any) -> bool:
    """Return whether the message list `value` ends with text from the assistant."""
    try:
        messages = parse_messages(_decode_cell(value))
    except RecordError:
        return False
    return any(item.events[-1].type == "assistant_message" for item in messages[-1:] if item.events)


def _find_content_paths(fields: dict[str, Any], mapping: FieldMapping) -> tuple[str | None, str | None]:
    """Return the paths of the input and the output. Without an output, the input is a whole conversation."""
    if mapping.messages:
        return mapping.messages, mapping.output
    messages_name = _find_messages_name(fields)
    input_path = mapping.input or messages_name or _find_name(fields, _INPUT_NAMES)
    has_messages = input_path is not None and input_path == messages_name
    output_path = mapping.output or _find_output_name(fields, messages_name if has_messages else None)
    if not (output_path or has_messages):
        raise RecordError(
            f"the record has neither messages nor an output. Its fields are: {format_name_list(fields, 10)}. "
            "Name one with --field output=NAME or --field messages=NAME"
        )
    return input_path, output_path


def _record_content(
    transcript: Transcript, fields: dict[str, Any], input_path: str | None, output_path: str | None
) -> None:
    input_value = _select_content(fields, input_path, "input" if output_path else "messages")
    is_history = not output_path or input_path == _find_messages_name(fields) or _is_input_list(input_value)
    if input_path is None:
        items: Any = []
    else:
        items = (
            _decode_cell(input_value) if is_history else [{"role": "user", "content": to_text(input_value)}]
        )
    messages = parse_messages(items)
    if output_path:
        # Otherwise the tool calls between the last prompt and the output are unknown.
        has_response = bool(messages) and messages[-1].role != "user"
        output = _select_content(fields, output_path, "output")
        if (replies := _parse_replies(output)) is None:
            transcript.output, transcript.answer_only = to_text(output), not has_response
            replies = [Message("assistant", [Event("assistant_message", {"content": transcript.output})])]
            if has_response and messages[-1].text == transcript.output:
                replies = []
        messages += replies
    if not any(message.role == "assistant" for message in messages):
        raise RecordError("the conversation has no message from the assistant")
    record_messages(transcript, [*_parse_system_messages(fields, items), *messages])
    if transcript.output is None:
        transcript.output = find_final_answer(transcript.events)
    if any(fields.get(name) for name in _CALL_LIST_NAMES):
        transcript.answer_only |= not any(event.type == "tool_call" for event in transcript.events)
    _set_usage(transcript, fields.get("usage"))


def _select_content(fields: dict[str, Any], path: str | None, key: str) -> Any:
    if path is None:
        return None
    if (value := select_field(fields, path)) is None:
        raise RecordError(
            f"the record has no value at {path!r}. Its fields are: {format_name_list(fields, 10)}. "
            f"Name another with --field {key}=NAME"
        )
    return value


def _is_input_list(value: Any) -> bool:
    return isinstance(value, list) and any(get_nested_value(item, "role") for item in value)


def _decode_cell(value: Any) -> Any:
    """Return the messages in `value`, which a table stores as JSON text."""
    return decode_json(value.encode()) if isinstance(value, str) else value


def _parse_replies(output: Any) -> list[Message] | None:
    """Return the messages in `output`, which may be a provider's response, or None if it is an answer."""
    match output:
        case {"choices": [{"message": dict(message)}, *_]}:
            return parse_messages([{"usage": output.get("usage"), "model": output.get("model")} | message])
        case {"object": "response", "output": list(items)}:
            return parse_messages(items)
        case {"role": "assistant"}:
            return parse_messages([output])
    return parse_messages(output) if is_message_list(output) else None


def _parse_system_messages(fields: dict[str, Any], items: Any) -> list[Message]:
    """Return the system prompts, which a judge needs. Anthropic stores the prompt in a separate field."""
    contents = [fields["system"]] if "messages" in fields and fields.get("system") else []
    contents += (item.get("content") for item in items if get_nested_value(item, "role") in _SYSTEM_ROLES)
    return [build_system_message(_join_text(content)) for content in contents if content]


def _join_text(content: Any) -> str:
    blocks = content if isinstance(content, list) else [content]
    return "\n".join(to_text(get_nested_value(block, "text") or block) for block in blocks)


def _set_usage(transcript: Transcript, record_usage: Any) -> None:
    """Set the metrics. The token counts are unknown unless every response has them."""
    event_types = [event.type for event in transcript.events]
    response_count, usage_count = event_types.count("turn_start"), event_types.count("token_usage")
    # With several responses, the record's `usage` may be that of the last one only.
    if response_count == 1 and not usage_count and (usage := parse_usage(record_usage)):
        transcript.add("token_usage", {"model": transcript.model} | usage)
        usage_count = 1
    if usage_count < response_count:
        transcript.events = [event for event in transcript.events if event.type != "token_usage"]
    transcript.metrics = compute_metrics(transcript.events)
