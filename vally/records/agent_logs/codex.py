"""A reader of Codex sessions, both saved rollouts and `codex exec --json` output."""

import operator
import re
import weakref
from collections import Counter
from typing import Any, override

from msgspec import structs

from vally.records.agent_logs.codex_history import ForkBoundary
from vally.records.agent_logs.codex_model import (
    CodexContentPart,
    CodexContext,
    CodexDisplayItem,
    CodexErrorInfo,
    CodexResponseItem,
    CodexUsage,
    CodexUsageRecord,
    convert_end_event,
)
from vally.records.agent_logs.codex_prompts import find_typed_texts, remove_editor_context
from vally.records.agent_logs.codex_scripts import ScriptTracker
from vally.records.agent_logs.codex_tools import (
    find_read_skill_files,
    normalize_call_arguments,
    parse_call_output,
)
from vally.records.agent_logs.unframed_log import UnframedLog
from vally.records.external_formats import build_usage_data, convert_value, normalize_timestamp
from vally.records.transcript import Transcript
from vally.records.unrecorded_events import mark_unrecorded

_SKILL_ELEMENT = re.compile(r"<skill>\s*<name>([^<]*)</name>\s*<path>([^<]*)</path>\n?(.*)</skill>", re.S)
_SUBAGENT_TOOL = re.compile(r"(?!mcp__)(?:\w+__)?(?:spawn_agent|spawn_agents_on_csv|resume_agent)")
_ROLE_BY_EVENT_TYPE = {"user_message": "user", "agent_message": "assistant", "agent_reasoning": "reasoning"}
_ROLE_BY_ITEM_TYPE = {
    "usermessage": "user",
    "agentmessage": "assistant",
    "plan": "assistant",
    "reasoning": "reasoning",
}


class CodexLog(UnframedLog):
    """Converts the lines of a Codex session to events."""

    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        self.last_error: CodexErrorInfo | None = None
        self._boundary: ForkBoundary | None = None
        # A reference cycle would retain the transcript until the next garbage collection.
        self._scripts = ScriptTracker(weakref.proxy(self))
        self._totals = CodexUsage()
        self._has_usage_records = False
        #: The thread ID and response ID of each usage record.
        self._counted_responses: set[tuple[str, str]] = set()
        self._displayed_message_ids: set[str] = set()
        self._duplicate_balance = Counter[tuple[str, str]]()
        self._has_response_ended = False
        self._success_by_call_id: dict[str, bool] = {}
        self._activated_skills: set[tuple[int | None, str]] = set()

    @override
    def feed(self, line: dict[str, Any]) -> None:
        self.timestamp = normalize_timestamp(line.get("timestamp"))
        # Mapping patterns would take longer than the rest of this method.
        kind, payload = line.get("type") if "payload" in line else None, line.get("payload")
        if kind == "session_meta":
            self._read_session_metadata(convert_value(payload, CodexContext, kind))
        elif kind == "token_usage_record" and self.is_subagent_usage(line):
            self._read_usage_record(payload, is_subagent=True)
        elif self._boundary and self._boundary.is_inherited(line):
            pass
        elif kind == "response_item":
            self._read_response_item(convert_value(payload, CodexResponseItem, kind))
        elif kind == "event_msg":
            self._read_event(payload)
        elif kind == "turn_context":
            self._update_metadata(convert_value(payload, CodexContext, kind))
        elif kind == "token_usage_record":
            self._has_usage_records = True
            self._read_usage_record(payload, is_subagent=False)
        elif line.get("type") == "compacted":
            self.add_event("system", eventType="compaction")
        else:
            self._read_stream_line(line)

    @override
    def close(self) -> None:
        self._scripts.finish_scripts()
        super().close()

    @override
    def add_call(self, call_id: str, name: str, arguments: Any, turn_id: str | None = None) -> None:
        """Append a `tool_call` event, which is marked if its subagent has a rollout of its own."""
        super().add_call(call_id, name, arguments, turn_id)
        if _SUBAGENT_TOOL.fullmatch(name):
            mark_unrecorded(self.calls[call_id], "subagent")

    @override
    def add_result(self, call_id: str, success: bool, result: Any) -> None:
        """Append the result of the tool call `call_id`, and activate the skills that it read."""
        super().add_result(call_id, success, result)
        match self.calls[call_id].get("arguments") if success and call_id in self.calls else None:
            case {"command": str(command)}:
                for path in find_read_skill_files(command):
                    self._activate_skill(path.parent.name, str(path))

    def is_subagent_usage(self, line: dict[str, Any]) -> bool:
        """Return whether `line` is a usage record of another thread in this session."""
        match line:
            case {"type": "token_usage_record", "payload": {"session_id": session, "thread_id": thread}}:
                return bool(session == self.transcript.session_id != thread)
        return False

    def _read_session_metadata(self, metadata: CodexContext) -> None:
        # Later lines of this type are a parent's, or updates.
        if self._boundary is None:
            self._boundary = ForkBoundary(metadata)
            self._scripts.has_items = metadata.history_mode == "paginated"
            self._update_metadata(metadata)

    def _read_usage_record(self, payload: object, *, is_subagent: bool) -> None:
        record = convert_value(payload, CodexUsageRecord, "token_usage_record")
        if record.response_id:
            if (key := (record.thread_id, record.response_id)) in self._counted_responses:
                return
            self._counted_responses.add(key)
        data = build_usage_data(record.model or self.transcript.model, *structs.astuple(record.usage))
        self.transcript.add("token_usage", data, self.timestamp, record.thread_id if is_subagent else None)

    def _read_stream_line(self, line: dict[str, Any]) -> None:
        match line:
            case {"type": "thread.started"}:
                self._update_metadata(convert_value(line, CodexContext, "thread.started"))
            case {"type": "turn.started"}:
                # The stream omits the prompt, but graders need the turn boundary.
                self.add_prompt("")
            case {"type": "item.started" | "item.completed" as kind, "item": item}:
                self._read_stream_item(
                    convert_value(item, CodexDisplayItem, kind), is_completed=kind == "item.completed"
                )
            case {"type": "turn.completed", "usage": totals}:
                self._read_token_totals(totals)
                self.end_response()
            case {"type": "turn.failed", "error": error}:
                self._read_error(error)

    def _read_event(self, event: Any) -> None:
        match event:
            case {"type": str(kind), "message": str(text)} | {"type": str(kind), "text": str(text)} if (
                kind in _ROLE_BY_EVENT_TYPE
            ):
                self._add_message(_ROLE_BY_EVENT_TYPE[kind], text, is_display_item=True)
            case {"type": "item_completed", "item": item}:
                self._read_display_item(convert_value(item, CodexDisplayItem, "item_completed"))
            case {"type": "token_count", "info": {"total_token_usage": totals} as info}:
                if not self._has_usage_records:
                    self._read_token_totals(totals, info.get("last_token_usage"))
            case {"type": "exec_command_end" | "patch_apply_end" | "mcp_tool_call_end", "call_id": str()}:
                if event["call_id"] in self.calls or self._scripts.is_active:
                    self._read_display_item(convert_end_event(event))
            case {"type": "error"}:
                self._read_error(event)
            case {"type": "task_complete" | "turn_complete" | "turn_aborted"}:
                self._scripts.finish_scripts()
                if event.get("error"):
                    self._read_error(event["error"])
                self.end_response()

    def _update_metadata(self, context: CodexContext) -> None:
        transcript = self.transcript
        transcript.session_id = transcript.session_id or context.id or context.thread_id
        transcript.work_dir = transcript.work_dir or context.cwd
        transcript.model = context.model or transcript.model

    def _read_response_item(self, item: CodexResponseItem) -> None:
        texts = [part.text for part in item.summary or item.content or () if part.text]
        if item.role == "user":
            self._read_user_input(item, texts)
        elif item.role == "assistant":
            self._read_assistant_message(item.id, "".join(texts))
        elif item.type == "reasoning":
            for text in texts:
                self._add_message("reasoning", text, is_display_item=False)
        elif item.type.endswith("_call"):
            self._read_call(item)
        # An output without `call_id` is context from the client.
        elif item.type.endswith("_output") and (call_id := item.call_id):
            self._has_response_ended = True
            if not self._scripts.read_output(call_id, item.output):
                success, text = parse_call_output(item.tools if item.output is None else item.output)
                self.add_result(call_id, success and self._success_by_call_id.pop(call_id, True), text)

    def _read_user_input(self, item: CodexResponseItem, texts: list[str]) -> None:
        for skill in filter(None, map(_SKILL_ELEMENT.match, texts)):
            self._activate_skill(skill[1], skill[2], skill[3])
        if prompt := "".join(find_typed_texts(item)):
            self._add_message("user", prompt, is_display_item=False)

    def _read_assistant_message(self, message_id: str | None, text: str) -> None:
        # The display item has no plan or citation markup, so its text may differ.
        if message_id not in self._displayed_message_ids or self._duplicate_balance["assistant", text] > 0:
            self._add_message("assistant", text, is_display_item=False)

    def _read_call(self, item: CodexResponseItem) -> None:
        call_id = item.call_id or item.id or ""
        arguments = normalize_call_arguments(item.arguments or item.input or item.action)
        self._continue_response()
        if not self._scripts.read_call(call_id, item.tool_name, arguments):
            self.add_call(call_id, item.tool_name, arguments)
            if item.call_id is None:
                # The provider ran it, and no output follows.
                self.add_result(call_id, item.status != "failed", "")

    def _read_display_item(self, item: CodexDisplayItem) -> None:
        if role := _ROLE_BY_ITEM_TYPE.get(item.type.replace("_", "").lower()):
            parts = convert_value(item.content or [], list[CodexContentPart], item.type)
            if text := item.text or "".join(part.text or "" for part in parts):
                self._displayed_message_ids.add(item.id)
                self._add_message(role, text, is_display_item=True)
        elif tool := item.to_tool_call():
            if item.id in self.calls:
                self._success_by_call_id[item.id] = item.is_successful
            else:
                self.add_result(self._scripts.add_item_call(item.id, *tool), item.is_successful, item.output)

    def _read_stream_item(self, item: CodexDisplayItem, *, is_completed: bool) -> None:
        if (tool := item.to_tool_call()) is None:
            if is_completed:
                self._read_display_item(item)
            return
        if item.id not in self.calls:
            self._continue_response()
            self.add_call(item.id, *tool)
        if is_completed:
            self._has_response_ended = True
            self.add_result(item.id, item.is_successful, item.output)
            # The stream restarts its item IDs for each prompt.
            del self.calls[item.id]

    def _add_message(self, role: str, text: str, *, is_display_item: bool) -> None:
        """Append an event with `text` for `role`, unless the message is a duplicate.

        A rollout may contain one message both as a response item and as a display item.
        """
        text = remove_editor_context(text) if role == "user" else text
        previous_balance = self._duplicate_balance[role, text]
        self._duplicate_balance[role, text] += 1 if is_display_item else -1
        if abs(self._duplicate_balance[role, text]) < abs(previous_balance):
            return
        if role == "user":
            self.add_prompt(text)
            return
        self._continue_response()
        if role == "assistant":
            self.add_assistant_message(text)
        else:
            self.add_event("reasoning", content=text)

    def _continue_response(self) -> None:
        if self._has_response_ended or not self.is_responding:
            self.start_response()
        self._has_response_ended = False

    def _activate_skill(self, name: str, path: str, content: str | None = None) -> None:
        # A long file is read in several calls.
        if (key := (self.transcript.turn, name)) not in self._activated_skills:
            self._activated_skills.add(key)
            self.add_event("skill_activation", name=name, path=path, content=content)

    def _read_token_totals(self, value: object, last_usage: object = None) -> None:
        """Record the usage of the response after which the thread's totals are `value`.

        `last_usage` is preferred, because the totals include the usage of a fork's parent.
        """
        previous_totals, self._totals = self._totals, convert_value(value, CodexUsage, "token usage")
        # Codex repeats the counts when rate limits change, so a fork may start with its parent's.
        is_inherited = self._boundary and self._boundary.is_fork and not self.is_responding
        if self._totals == previous_totals or is_inherited:
            return
        counts = structs.astuple(convert_value(last_usage or value, CodexUsage, "token usage"))
        # Older versions count from zero again when a session is resumed.
        if not last_usage and self._totals.input_tokens >= previous_totals.input_tokens:
            counts = tuple(map(operator.sub, counts, structs.astuple(previous_totals), strict=True))
        if any(counts):
            self.add_event("token_usage", **build_usage_data(self.transcript.model, *counts))

    def _read_error(self, value: object) -> None:
        self.last_error = error = convert_value(value, CodexErrorInfo, "error")
        events = self.transcript.events
        if not (events and events[-1].type == "error" and events[-1].get("message") == error.message):
            self.add_event("error", message=error.message, type=error.error_type, code=error.http_status_code)
