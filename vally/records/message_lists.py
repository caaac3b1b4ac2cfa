"""Recording of parsed message lists in a transcript, as a whole conversation or as one reply at a time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from vally.errors import RecordError
from vally.records.message_formats import Message
from vally.records.metrics import find_last_answer
from vally.records.trajectory import Event
from vally.records.transcript import Transcript

#: The `toolName` of a result whose call is missing.
UNKNOWN_TOOL_NAME = "unknown"


def add_messages(transcript: Transcript, messages: Sequence[Message], timestamp: str | None = None) -> None:
    """Append the events of `messages` to `transcript`. Each user message starts a turn.

    Consecutive assistant messages and their tool results form one response.
    """
    if not messages:
        return
    response_count = [event.type for event in transcript.events].count("turn_start")
    # An ID may be reused, and then refers to the latest call.
    tool_names = {
        event.get_text("toolCallId"): event.get("toolName")
        for event in transcript.events
        if event.type == "tool_call"
    }
    response: dict[str, Any] = {}
    pending_call_ids: list[str] = []
    previous_role = None
    for message in messages:
        is_response_start = message.role == "assistant" and previous_role != "assistant"
        previous_role = message.role
        if response and (is_response_start or message.role == "user"):
            transcript.add_unvalidated("turn_end", response, timestamp)
            response = {}
        if is_response_start:
            response = {"turnId": str(response_count)}
            response_count += 1
            pending_call_ids = []
            transcript.add_unvalidated("turn_start", response, timestamp)
        if message.usage:
            add_usage(transcript, message.usage, timestamp)
        for event in message.events:
            data = event.data
            if event.type == "tool_call":
                tool_names[data["toolCallId"]] = data["toolName"]
                pending_call_ids.append(data["toolCallId"])
                data = data | response
            elif event.type == "tool_result":
                # Ollama's results have no ID, and follow the order of the calls.
                if not data["toolCallId"] and pending_call_ids:
                    data = data | {"toolCallId": pending_call_ids[0]}
                if data["toolCallId"] in pending_call_ids:
                    pending_call_ids.remove(data["toolCallId"])
                data = {"toolName": tool_names.get(data["toolCallId"], UNKNOWN_TOOL_NAME)} | data
            transcript.add_unvalidated(event.type, data, timestamp, event.agent_id)
    if response:
        transcript.add("turn_end", response, timestamp)


def add_usage(transcript: Transcript, usage: dict[str, Any], timestamp: str | None = None) -> None:
    """Append a `token_usage` event.

    The event's model defaults to `transcript.model`, which is set from `usage` if it is unknown.
    """
    if transcript.model == "unknown":
        transcript.model = usage.get("model", "unknown")
    transcript.add("token_usage", {"model": transcript.model} | usage, timestamp)


class ReplyRecorder:
    """Records the message lists that an agent returns in one trial, each of which may repeat the history."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._previous_messages: list[Message] = []
        self._prompt_counts: defaultdict[str, int] = defaultdict(int)

    def record_reply(
        self, prompt: str, messages: list[Message], answer: str | None = None, timestamp: str | None = None
    ) -> bool:
        """Append the new events of `messages`, the reply to the recorded `prompt`, and set the output.

        Args:
            prompt: The prompt of the current turn.
            messages: The turn's messages, with or without the prompt and the previous turns.
            answer: The final answer. By default, it is the assistant's last text in this turn.
            timestamp: The time at which the reply arrived.

        Returns:
            Whether a new message is from the assistant. Otherwise, the turn's tool calls are unknown.

        Raises:
            RecordError: No new message is from the assistant, and `answer` is None.
        """
        transcript, event_count = self._transcript, len(self._transcript.events)
        new_messages = self._select_new_messages(prompt.strip(), messages)
        self._previous_messages = messages
        has_response = any(item.role == "assistant" and item.events for item in new_messages)
        if answer is None and not has_response:
            raise RecordError("the list has no assistant message after the prompt")
        # A user message that the agent wrote for itself is not a turn of the stimulus.
        new_messages = [
            Message("tool", [Event("custom", {"source": "user", "message": message.text})])
            if message.role == "user"
            else message
            for message in new_messages
        ]
        events = [event for message in new_messages for event in message.events]
        if answer is not None and answer != find_last_answer(events):
            new_messages.append(Message("assistant", [Event("assistant_message", {"content": answer})]))
        add_messages(transcript, new_messages, timestamp)
        transcript.output = find_last_answer(transcript.events[event_count:]) if answer is None else answer
        return has_response

    def _select_new_messages(self, prompt: str, messages: list[Message]) -> list[Message]:
        """Return the messages that follow `prompt` and the history."""
        self._prompt_counts[prompt] += 1
        previous, history_length = self._previous_messages, len(self._previous_messages)
        prompt_indices = [
            index
            for index, item in enumerate(messages)
            if item.role == "user" and item.text.strip() == prompt
        ]
        has_history = bool(previous) and [item.events for item in messages[:history_length]] == [
            item.events for item in previous
        ]
        if has_history and len(messages) == history_length:
            # An equal list is a repeated reply, unless its user messages belong to other prompts.
            user_texts = [item.text for item in messages if item.role == "user"]
            has_history = bool(user_texts) and not any(prompt in text for text in user_texts)
        if has_history:
            start = history_length
        elif prompt_indices:
            # An agent may repeat the prompt to itself, so the last occurrence could skip tool calls.
            start = prompt_indices[min(self._prompt_counts[prompt], len(prompt_indices)) - 1]
        else:
            start = self._find_history_end(messages)
        has_prompt = start < len(messages) and messages[start].role == "user"
        return messages[start + has_prompt :]

    def _find_history_end(self, messages: list[Message]) -> int:
        """Return the index after a truncated history in `messages`, or 0 if there is none."""
        if self._previous_messages:
            for index in range(1, len(messages)):
                if (
                    messages[index].role == "user"
                    and messages[index - 1].events == self._previous_messages[-1].events
                ):
                    return index
        return 0
