"""A reader of Claude Code sessions, both saved logs and `--output-format stream-json` output."""

from pathlib import Path, PurePosixPath
from typing import Any, override

from msgspec import Struct, field

from vally.records.agent_logs.claude_code_input import parse_typed_input
from vally.records.agent_logs.claude_code_subagents import SubagentLogs
from vally.records.agent_logs.claude_code_usage import ClaudeUsageTracker, MessageUsage, ModelTotals
from vally.records.agent_logs.unframed_log import UnframedLog
from vally.records.external_formats import (
    build_user_command_data,
    convert_value,
    normalize_timestamp,
    omit_none_values,
)
from vally.records.trajectory import Event
from vally.records.transcript import Transcript
from vally.records.unrecorded_events import clear_unrecorded, find_marked_calls, mark_unrecorded
from vally.support.json_codec import to_text

_SKILL_TEXT_PREFIX = "Base directory for this skill: "
_SUBAGENT_TOOLS = frozenset({"Agent", "Task", "Workflow"})
# The errors with which Claude Code rejects a call before it launches a subagent.
_LAUNCH_ERROR_PREFIXES = ("<tool_use_error>", "Agent type '", "Permission to use ")
# The values of `origin.kind` for messages that no user typed.
_GENERATED_ORIGINS = frozenset(
    {
        "auto-continuation",
        "channel",
        "coordinator",
        "observer",
        "observer-activity",
        "peer",
        "task-notification",
    }
)


class _ContentBlock(Struct, gc=False):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = "unknown"
    input: Any = None
    tool_use_id: str = ""
    content: Any = None
    is_error: bool | None = None


class _Message(Struct, gc=False):
    content: str | list[_ContentBlock]
    id: str | None = None
    model: str | None = None
    usage: MessageUsage | None = None
    stop_reason: str | None = None

    @property
    def content_blocks(self) -> list[_ContentBlock]:
        return [_ContentBlock("text", self.content)] if isinstance(self.content, str) else self.content


class _Origin(Struct, gc=False):
    kind: str = ""


class _MessageLine(Struct, gc=False):
    """A `user` or `assistant` line. Keys are camel case in the saved log, and mostly not in the stream."""

    message: _Message
    uuid: str | None = None
    #: Empty in a line that a client sends to Claude Code.
    session_id: str | None = None
    saved_session_id: str | None = field(default=None, name="sessionId")
    origin: _Origin | str | None = None
    #: Set on the lines that a fork copied from its parent session.
    forked_from: Any = field(default=None, name="forkedFrom")
    error: Any = None
    parent_tool_use_id: str | None = None
    agent_id: str | None = field(default=None, name="agentId")
    is_sidechain: bool | None = field(default=None, name="isSidechain")
    is_meta: bool | None = field(default=None, name="isMeta")
    is_synthetic: bool | None = field(default=None, name="isSynthetic")
    is_summary: bool | None = field(default=None, name="isCompactSummary")
    is_api_error: bool | None = field(default=None, name="isApiErrorMessage")

    @property
    def has_generated_origin(self) -> bool:
        """Whether the message came from another agent or a task.

        A subagent's `coordinator` counts as its user.
        """
        kind = self.origin.kind if isinstance(self.origin, _Origin) else self.origin
        return kind in _GENERATED_ORIGINS and not (
            kind == "coordinator" and (self.is_sidechain or self.parent_tool_use_id)
        )


class _SystemLine(Struct, gc=False):
    subtype: str = ""
    uuid: str | None = None
    content: Any = None
    model: str | None = None
    skills: list[str] | None = None


class ClaudeResultLine(Struct, gc=False):
    """The `result` line, which ends each answer in the stream."""

    subtype: str = ""
    is_error: bool = False
    result: Any = None
    errors: list[str] = []
    api_error_status: int | None = None
    totals: dict[str, ModelTotals] = field(default_factory=dict, name="modelUsage")

    @property
    def error_message(self) -> str:
        """The joined `errors`, or else `result` or `subtype`."""
        return "; ".join(self.errors) or str(self.result or self.subtype)


class ClaudeCodeLog(UnframedLog):
    """Converts the lines of a Claude Code session to events."""

    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        self.result_line: ClaudeResultLine | None = None
        self._usage_tracker = ClaudeUsageTracker()
        self._message_id: str | None = None
        self._is_refusal = False
        self._root_is_sidechain: bool | None = None
        self._skills_without_text: list[Event] = []
        self._line_keys: set[tuple[str, ...]] = set()
        # The text and timestamp of a built-in command, until it is known whether the model responds to it.
        self._pending_command: tuple[str, str | None] | None = None
        self._subagent_logs = SubagentLogs(None)
        self._is_interrupted = False
        #: The IDs of the calls whose subagent has a response in the log, and of the calls whose result names
        #: the subagent.
        self._recorded_launch_ids: set[str] = set()
        self._linked_launch_ids: set[str] = set()

    @override
    def set_path(self, path: Path) -> None:
        self._subagent_logs = SubagentLogs(path)

    @override
    def feed(self, line: dict[str, Any]) -> None:
        # A mapping pattern is slow even if it fails, and most lines match none.
        if line.get("type") not in ("user", "assistant"):
            line = _unwrap_message_line(line)
        if "toolUseResult" in line:
            self._read_subagent_link(line)
        kind = line.get("type")
        self.timestamp, self.agent_id = normalize_timestamp(line.get("timestamp")), None
        if isinstance(session_id := line.get("sessionId") or line.get("session_id"), str) and session_id:
            self.transcript.session_id = session_id
        if self.transcript.work_dir is None and isinstance(line.get("cwd"), str):
            self.transcript.work_dir = line["cwd"]
        if kind in ("user", "assistant"):
            message_line = convert_value(line, _MessageLine, kind)
            call_ids = [block.id or block.tool_use_id for block in message_line.message.content_blocks]
            if not self._register_line(message_line.uuid, kind, *filter(None, call_ids)):
                return
            self.agent_id = self._resolve_agent_id(message_line)
            # A saved log may have only the prompt of a subagent that runs in the background.
            if self.agent_id and (kind == "assistant" or message_line.session_id):
                self._record_subagent_line(message_line.parent_tool_use_id)
            (self._read_user_line if kind == "user" else self._read_assistant_line)(message_line)
        elif kind == "system":
            system_line = convert_value(line, _SystemLine, kind)
            if self._register_line(system_line.uuid, system_line.subtype):
                self._read_system_line(system_line)
        elif kind == "result" and "subtype" in line:
            self._read_result_line(convert_value(line, ClaudeResultLine, kind))

    @override
    def close(self) -> None:
        self.agent_id = None
        self._resolve_pending_command(is_prompt=False)
        super().close()
        log_count = self._subagent_logs.read_remaining_logs(self.feed)
        # Such a log does not name its call, so the calls are complete only if there are enough logs.
        if log_count >= len(calls := self._find_unlinked_launches()):
            for call in calls:
                clear_unrecorded(call)

    def _read_subagent_link(self, line: dict[str, Any]) -> None:
        match line:
            case {
                "toolUseResult": {"agentId": str(agent_id)},
                "message": {"content": [{"tool_use_id": str(call_id)}, *_]},
            }:
                self._link_subagent(agent_id, call_id)

    def _link_subagent(self, agent_id: str, call_id: str) -> None:
        """Read the log of the subagent `agent_id`, and mark the call `call_id` if its events are missing."""
        self._linked_launch_ids.add(call_id)
        was_read = self._subagent_logs.has_read_log(agent_id)
        self._subagent_logs.read_log(agent_id, call_id, self.feed)
        if was_read:
            # The call resumed the subagent, whose log has the events of both calls.
            self._record_subagent_line(call_id)
        elif call_id in self.calls and call_id not in self._recorded_launch_ids:
            mark_unrecorded(self.calls[call_id], "subagent")

    def _record_subagent_line(self, call_id: str | None) -> None:
        """Clear the marker of the call `call_id`. Old logs have subagents inline, without a `call_id`."""
        if call_id is None:
            for call in self._find_unlinked_launches():
                clear_unrecorded(call)
        elif call_id in self.calls:
            self._recorded_launch_ids.add(call_id)
            clear_unrecorded(self.calls[call_id])

    def _find_unlinked_launches(self) -> list[Event]:
        calls = find_marked_calls(self.calls.values())
        return [call for call in calls if call.get("toolCallId") not in self._linked_launch_ids]

    def _register_line(self, uuid: str | None, *qualifiers: str) -> bool:
        """Return whether the line is new. Claude Code writes lines again after a compaction or a resume."""
        if not uuid:
            return True
        is_new = (key := (uuid, *qualifiers)) not in self._line_keys
        self._line_keys.add(key)
        return is_new

    def _resolve_agent_id(self, line: _MessageLine) -> str | None:
        """Return the ID of the subagent that emitted `line`, or `None` for the main agent.

        The ID is the `subagent_type` of the launching call, if that call is known.
        """
        if line.parent_tool_use_id and (call := self.calls.get(line.parent_tool_use_id)):
            name = str(_get_argument(call, "subagent_type") or "general-purpose")
            call.data["launchedAgentIds"] = [name]
            return name
        if self._root_is_sidechain is None:
            # In a subagent's own file every line is a sidechain, and that subagent is the one graded.
            self._root_is_sidechain = bool(line.is_sidechain)
        if line.is_sidechain and (line.parent_tool_use_id or not self._root_is_sidechain):
            return line.agent_id or "subagent"
        return line.parent_tool_use_id

    def _read_user_line(self, line: _MessageLine) -> None:
        blocks = line.message.content_blocks
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            self._read_tool_result(result)
        text_blocks = [block.text for block in blocks if block.type == "text"]
        text = "\n".join(text_blocks)
        if line.is_summary or line.has_generated_origin or text.startswith("<task-notification>"):
            # The next response answers this line, and not a command before it.
            self._resolve_pending_command(is_prompt=False)
        if text.startswith("[Request interrupted by user") and self.agent_id is None:
            self._is_interrupted = True
        if line.session_id == "" and not results:
            self.add_prompt(text)
        elif line.is_meta or line.is_synthetic:
            if text.startswith(_SKILL_TEXT_PREFIX):
                self._resolve_pending_command(is_prompt=True)
                self._read_skill_text(text)
        elif line.is_summary or line.has_generated_origin:
            return
        elif not results:
            has_attachment = len(text_blocks) < len(blocks)
            self._read_typed_input(text_blocks, has_attachment=has_attachment)
        elif line.saved_session_id:
            # In an interactive session, a comment on a permission prompt is saved with the call's result.
            self._read_typed_input(text_blocks)

    def _read_typed_input(self, text_blocks: list[str], *, has_attachment: bool = False) -> None:
        typed_input = parse_typed_input(text_blocks)
        if typed_input or has_attachment:
            self._resolve_pending_command(is_prompt=False)
            kind, text = typed_input or ("prompt", "")
            if kind == "prompt" or self.agent_id:
                self.add_prompt(text)
            elif kind == "local" or self._is_awaiting_model():
                self._add_user_command(text)
            else:
                self._pending_command = text, self.timestamp

    def _add_user_command(self, text: str) -> None:
        # Without a timestamp, because an `/exit` hours after the last answer is not the agent's wall time.
        self.transcript.add("system", build_user_command_data(text))

    def _is_awaiting_model(self) -> bool:
        """Return whether the model would respond without further input."""
        types = (event.type for event in reversed(self.transcript.events) if event.type != "system")
        return not self._is_interrupted and next(types, None) in ("tool_call", "tool_result")

    def _resolve_pending_command(self, *, is_prompt: bool) -> None:
        """Record the pending command as a prompt, such as `/plan TEXT`, or as local, such as `/model`."""
        if self._pending_command and self.agent_id is None:
            (text, timestamp), self._pending_command = self._pending_command, None
            if is_prompt:
                self.add_prompt(text)
                self.transcript.events[-1].timestamp = timestamp
            else:
                self._add_user_command(text)

    def _read_tool_result(self, block: _ContentBlock) -> None:
        text = _format_result_content(block.content)
        self.add_result(block.tool_use_id, not block.is_error, text)
        call = self.calls.get(block.tool_use_id)
        if call and block.is_error and text.startswith(_LAUNCH_ERROR_PREFIXES):
            clear_unrecorded(call)
        if call and call.get("toolName") == "Skill" and not block.is_error:
            name = str(_get_argument(call, "skill") or _get_argument(call, "command")).removeprefix("/")
            self._skills_without_text.append(self.add_event("skill_activation", name=name, path=""))

    def _read_skill_text(self, text: str) -> None:
        """Set the path and content of a `skill_activation` event from the skill message `text`.

        The message follows the result of the Skill tool or a `/name` prompt.
        """
        directory, _, content = text.removeprefix(_SKILL_TEXT_PREFIX).partition("\n\n")
        pending_events = self._skills_without_text
        event = (
            pending_events.pop(0)
            if pending_events
            else self.add_event("skill_activation", name=PurePosixPath(directory).name)
        )
        event.data |= {"path": f"{directory}/SKILL.md", "content": content}

    def _read_assistant_line(self, line: _MessageLine) -> None:
        message = line.message
        is_error = bool(line.error or line.is_api_error)
        is_refusal = is_error and message.stop_reason == "refusal"
        if self.agent_id is None:
            self._is_refusal, self._is_interrupted = is_refusal, False
        self._resolve_pending_command(is_prompt=is_error or message.model != "<synthetic>")
        if is_error:
            text = "\n".join(block.text for block in message.content_blocks)
            if is_refusal:
                self._read_refusal(text)
            else:
                self.add_event(
                    "error", message=text, type=line.error if isinstance(line.error, str) else None
                )
            return
        if message.model == "<synthetic>":
            return
        # A built-in skill has no directory, so no text follows its activation.
        self._skills_without_text = [
            event for event in self._skills_without_text if event.agent_id != self.agent_id
        ]
        if self.agent_id is None:
            self.transcript.model = message.model or self.transcript.model
            # Each block of a response is a separate line.
            if not self.is_responding or message.id is None or message.id != self._message_id:
                self.start_response()
            self._message_id = message.id
        if message.usage and not line.forked_from:
            data = message.usage.to_event_data(message.model or self.transcript.model)
            if self._usage_tracker.add_message(message.id, data):
                self.transcript.add("token_usage", data, self.timestamp, self.agent_id)
        for block in message.content_blocks:
            self._read_block(block, message)

    def _read_refusal(self, text: str) -> None:
        """Record the model refusal `text` as an assistant message.

        Claude Code reports it as an API error, but an error would be excluded from the pass rate.
        """
        if self.agent_id is None and not self.is_responding:
            self.start_response()
        self.add_assistant_message(text)
        self.add_event("custom", message="The model refused.", source="model")

    def _read_block(self, block: _ContentBlock, message: _Message) -> None:
        if block.type == "text":
            self.add_assistant_message(block.text)
        elif block.type == "thinking" and block.thinking.strip():
            self.add_event("reasoning", content=block.thinking)
        elif block.type in ("tool_use", "server_tool_use", "mcp_tool_use"):
            self.add_call(block.id, block.name, block.input, self.agent_id and message.id)
            if block.name in _SUBAGENT_TOOLS:
                mark_unrecorded(self.calls[block.id], "subagent")
        elif block.type.endswith("_tool_result"):
            self._read_tool_result(block)

    def _read_system_line(self, line: _SystemLine) -> None:
        if line.subtype == "compact_boundary":
            self._resolve_pending_command(is_prompt=False)
            self.add_event("system", eventType="compaction")
        elif line.subtype == "local_command":
            if typed_input := parse_typed_input([to_text(line.content)]):
                self._resolve_pending_command(is_prompt=False)
                self._add_user_command(typed_input.text)
        elif line.subtype == "init":
            self.transcript.model = line.model or self.transcript.model
            self.transcript.skills_loaded = line.skills or []
            self._add_slash_command_skill()

    def _add_slash_command_skill(self) -> None:
        """Add the activation for a `/name` prompt, which the stream does not report."""
        events = self.transcript.events
        prompt = events[-1].get("content") if events and events[-1].type == "user_message" else ""
        if (
            prompt.startswith("/")
            and (name := prompt.split(maxsplit=1)[0][1:]) in self.transcript.skills_loaded
        ):
            self.add_event("skill_activation", name=name, path="")

    def _read_result_line(self, line: ClaudeResultLine) -> None:
        self.result_line = line
        line.is_error = line.is_error and not self._is_refusal
        if line.is_error:
            events = self.transcript.events
            # An API error was also emitted as the preceding message.
            error = (
                events[-1]
                if events and events[-1].type == "error"
                else self.add_event("error", type=line.subtype)
            )
            error.data |= omit_none_values(message=line.error_message, code=line.api_error_status)
        for data in self._usage_tracker.reconcile_totals(line.totals):
            self.transcript.add("token_usage", data, self.timestamp)
        self._is_refusal = False
        self.end_response()


def _get_argument(call: Event, key: str) -> Any:
    arguments = call.get("arguments")
    return arguments.get(key) if isinstance(arguments, dict) else None


def _unwrap_message_line(line: dict[str, Any]) -> dict[str, Any]:
    """Return the `user` or `assistant` line that `line` contains, or else `line`."""
    match line:
        case {"type": "attachment", "attachment": {"type": "queued_command", "prompt": prompt} as attachment}:
            # A message that was typed while the agent was working.
            if attachment.get("commandMode") in ("prompt", None):
                return line | {
                    "type": "user",
                    "message": {"content": prompt},
                    "uuid": attachment.get("source_uuid") or line.get("uuid"),
                    "origin": attachment.get("origin"),
                    "isMeta": attachment.get("isMeta"),
                }
        case {
            "type": "progress",
            "parentToolUseID": str(call_id),
            "data": {"type": "agent_progress" | "skill_progress", "message": {"message": _} as message_line},
        }:
            return {"timestamp": line.get("timestamp"), **message_line, "parent_tool_use_id": call_id}
    return line


def _format_result_content(content: Any) -> str:
    if not isinstance(content, list):
        return to_text(content)
    return "\n".join(map(_format_content_block, content))


def _format_content_block(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    return "[image]" if kind == "image" else to_text(block.get("text") if kind == "text" else block)
