"""Serialization of trajectories as ATIF documents."""

from itertools import pairwise
from typing import Any

import msgspec

from vally.records.atif_model import (
    CACHE_WRITES_KEY,
    SKILL_NOTICE_PREFIX,
    AtifAgent,
    AtifDocument,
    AtifObservation,
    AtifResult,
    AtifStep,
    AtifSubagentReference,
    AtifToolCall,
    FinalMetrics,
    StepMetrics,
)
from vally.records.external_formats import TOKEN_COUNT_KEYS
from vally.records.trajectory import Event, Metadata, Trajectory
from vally.records.unrecorded_events import UNRECORDED_KEY, restore_markers
from vally.support.json_codec import to_text

_SCHEMA_VERSION = "ATIF-v1.7"


def write_atif(trajectory: Trajectory) -> dict[str, Any]:
    """Convert a trajectory to an ATIF document.

    Args:
        trajectory: The trajectory to convert.

    Returns:
        The document as JSON-compatible values. It reads back with the same messages, calls, results, skills
            and token counts.
    """
    metadata = trajectory.metadata or Metadata()
    root = _StepWriter()
    children: dict[str, _StepWriter] = {}
    for event in restore_markers(trajectory):
        if event.agent_id is not None and event.agent_id not in children:
            children[event.agent_id] = _StepWriter()
            root.add_subagent_reference(event.agent_id)
        (root if event.agent_id is None else children[event.agent_id]).write_event(event)

    document = root.build_document(metadata.executor, metadata.model)
    document.session_id = trajectory.id
    document.extra = {"answer_only": True} if trajectory.answer_only else None
    document.subagent_trajectories = [
        msgspec.structs.replace(child.build_document(name, None), trajectory_id=name)
        for name, child in children.items()
    ] or None
    if (usage := trajectory.metrics and trajectory.metrics.token_usage) and usage.total_tokens:
        # ATIF has no total of cache writes; the steps carry them.
        document.final_metrics = FinalMetrics(
            usage.input_tokens, usage.output_tokens, usage.cache_read_tokens
        )
    result: dict[str, Any] = msgspec.to_builtins(document)
    return result


def _append_result(step: AtifStep, result: AtifResult) -> None:
    step.observation = AtifObservation([*step.results, result])


class _StepWriter:
    """Groups one agent's events into steps. An agent step holds one message and the calls that follow it."""

    def __init__(self) -> None:
        self._steps: list[AtifStep] = []
        self._last_agent_step: AtifStep | None = None
        self._is_responding = False
        self._calls: dict[str, tuple[AtifStep, AtifToolCall]] = {}
        self._call_id_by_subagent: dict[str, str] = {}
        self._references: list[tuple[AtifStep, str]] = []
        self._called_skills: set[str] = set()

    def write_event(self, event: Event) -> None:
        match event.type:
            case "user_message":
                self._is_responding = False
                self._append_step(AtifStep(0, "user", event.get_text("content")), event)
            case "turn_start":
                self._start_response(event)
            case "turn_end":
                self._is_responding = False
            case "assistant_message" | "reasoning":
                self._write_text(event)
            case "tool_call":
                self._write_call(event)
            case "tool_result":
                self._write_result(event)
            case "token_usage":
                self._write_usage(event)
            case "skill_activation":
                self._write_skill_activation(event)
            case _:
                self._write_other_event(event)

    def add_subagent_reference(self, subagent: str) -> None:
        self._references.append((self._last_agent_step or self._start_response(None), subagent))

    def build_document(self, name: str, model: str | None) -> AtifDocument:
        for step, subagent in self._references:
            self._link_subagent(step, subagent)
        steps = self._steps[:1] or [AtifStep(0, "system", "")]
        for previous, step in pairwise(self._steps):
            # A reader counts a skill that two adjacent steps name as one activation.
            if previous.source != step.source and set(previous.skill_names) & set(step.skill_names):
                steps.append(AtifStep(0, "system", ""))
            steps.append(step)
        for step_id, step in enumerate(steps, 1):
            step.step_id = step_id
        return AtifDocument(
            schema_version=_SCHEMA_VERSION, agent=AtifAgent(name, "unknown", model), steps=steps
        )

    def _link_subagent(self, step: AtifStep, subagent: str) -> None:
        """Link `subagent` to the result of the call that launched it, or else to a new result."""
        call_id = self._call_id_by_subagent.get(subagent)
        results = self._calls[call_id][0].results if call_id else []
        result = next((result for result in results if result.source_call_id == call_id), None)
        # An empty result with a subagent reference would read back as a placeholder.
        if result is None or not result.content:
            _append_result(step, result := AtifResult())
        result.subagent_trajectory_ref = [
            *(result.subagent_trajectory_ref or ()),
            AtifSubagentReference(subagent),
        ]

    def _append_step(self, step: AtifStep, event: Event | None) -> AtifStep:
        step.timestamp = event.timestamp if event else None
        self._steps.append(step)
        return step

    def _start_response(self, event: Event | None) -> AtifStep:
        self._is_responding = True
        self._last_agent_step = self._append_step(AtifStep(0, "agent", ""), event)
        return self._last_agent_step

    def _get_or_start_response(self, event: Event) -> AtifStep:
        return (
            self._last_agent_step
            if self._last_agent_step and self._is_responding
            else self._start_response(event)
        )

    def _write_text(self, event: Event) -> None:
        step, text = self._get_or_start_response(event), event.get_text("content")
        if text and (step.message or step.results or (event.type == "reasoning" and step.reasoning_content)):
            step = self._start_response(event)
        if event.type == "reasoning":
            step.reasoning_content = text or step.reasoning_content
        else:
            step.message = text or step.message

    def _write_call(self, event: Event) -> None:
        step, arguments = self._get_or_start_response(event), event.get("arguments")
        if not isinstance(arguments, dict):
            arguments = {} if arguments is None else {"input": arguments}
        call = AtifToolCall(event.get_text("toolCallId"), event.get_text("toolName"), arguments)
        if kind := event.get(UNRECORDED_KEY):
            call.extra = {UNRECORDED_KEY: kind}
        if call.skill_name and call.skill_name not in step.skill_names:
            self._called_skills.add(call.skill_name)
        step.tool_calls = [*(step.tool_calls or ()), call]
        self._calls[call.tool_call_id] = step, call
        if isinstance(agent_ids := event.get("launchedAgentIds"), list):
            self._call_id_by_subagent |= {to_text(subagent): call.tool_call_id for subagent in agent_ids}

    def _write_result(self, event: Event) -> None:
        call_id = event.get_text("toolCallId")
        step, call = self._calls.get(call_id) or (self._get_or_start_response(event), None)
        if call and event.get("success") is False:
            call.extra = (call.extra or {}) | {"tool_call_result": "failure"}
        # ATIF lets a result name only a call of its own step.
        _append_result(step, AtifResult(call_id if call else None, event.get_text("result")))

    def _write_usage(self, event: Event) -> None:
        # Some agents report usage after the response has ended.
        step = (
            self._last_agent_step
            if self._last_agent_step and not self._last_agent_step.metrics
            else self._start_response(event)
        )
        step.model_name = event.get("model")
        input_count, output_count, cache_read, cache_write = map(event.get, TOKEN_COUNT_KEYS)
        step.metrics = StepMetrics(input_count or 0, output_count or 0, cache_read or None)
        step.metrics.extra = {CACHE_WRITES_KEY: cache_write} if cache_write else None
        if isinstance(cost := event.get("cost"), dict) and cost.get("unit") == "usd":
            step.metrics.cost_usd = cost.get("amount")

    def _write_skill_activation(self, event: Event) -> None:
        name = event.get_text("name")
        if name in self._called_skills:
            self._called_skills.remove(name)
        else:
            self._append_step(AtifStep(0, "system", SKILL_NOTICE_PREFIX + name), event)

    def _write_other_event(self, event: Event) -> None:
        message = event.get_text("message")
        if event.type == "system":
            extra = {"context_management": {"type": event.get("eventType")}}
            step = self._append_step(AtifStep(0, "system", message, extra=extra), event)
            if observation := event.get("observation"):
                _append_result(step, AtifResult(content=to_text(observation)))
        elif event.type == "custom" and event.get("source") == "observation":
            _append_result(self._get_or_start_response(event), AtifResult(content=message))
        elif event.type == "error":
            self._append_step(AtifStep(0, "system", f"Error: {message}", extra={"error": event.data}), event)
        elif message:
            self._append_step(AtifStep(0, "system", message), event)
