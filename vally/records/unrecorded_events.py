"""The marker of a tool call that caused events which its log lacks."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from vally.records.trajectory import Event, Trajectory

#: The key of the marker in the data of a `tool_call` event.
UNRECORDED_KEY = "unrecorded"
#: `subagent`: the events of the subagent that the call launched. `calls`: other calls of the call's script.
UnrecordedKind = Literal["subagent", "calls"]
#: The data keys needed to find a marked call and to identify it in an error message.
MARKED_CALL_FIELDS = {"tool_call": (UNRECORDED_KEY, "toolName", "toolCallId")}


def mark_unrecorded(call: Event, kind: UnrecordedKind) -> None:
    """Mark `call` as lacking the events of `kind`."""
    call.data[UNRECORDED_KEY] = kind


def clear_unrecorded(call: Event) -> None:
    """Remove the marker of `call`, if it has one."""
    call.data.pop(UNRECORDED_KEY, None)


def find_marked_calls(events: Iterable[Event]) -> list[Event]:
    """Return the tool calls among `events` that have the marker."""
    return [event for event in events if event.type == "tool_call" and event.get(UNRECORDED_KEY)]


def move_markers_to_trajectory(trajectory: Trajectory) -> None:
    """Replace the `subagent` markers of `trajectory` with its `unrecorded_subagent_calls`.

    The events of a converted ATIF document must equal those that Microsoft Vally writes.
    """
    for call in find_marked_calls(trajectory.events):
        if call.get(UNRECORDED_KEY) == "subagent":
            trajectory.unrecorded_subagent_calls.append(call.get_text("toolCallId"))
            clear_unrecorded(call)


def restore_markers(trajectory: Trajectory) -> list[Event]:
    """Return the events of `trajectory`, with a marked copy of each call in `unrecorded_subagent_calls`."""
    return [
        replace(event, data=event.data | {UNRECORDED_KEY: "subagent"})
        if event.type == "tool_call" and event.get("toolCallId") in trajectory.unrecorded_subagent_calls
        else event
        for event in trajectory.events
    ]


def find_listed_calls(trajectory: Trajectory) -> list[Event]:
    """Return a marked copy of each call in `trajectory.unrecorded_subagent_calls`."""
    if not (call_ids := trajectory.unrecorded_subagent_calls):
        return []
    return [
        call for call in find_marked_calls(restore_markers(trajectory)) if call.get("toolCallId") in call_ids
    ]
