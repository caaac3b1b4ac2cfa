"""Only typed text is a prompt, repeated history counts once, and subagents keep their own calls."""

import gzip
import json
import weakref
from hashlib import sha256

import pytest

from tests.records.test_logs import build_claude_line, build_copilot_line, get_event_values, read_trajectory
from vally.errors import RecordError
from vally.records.agent_logs.claude_code import ClaudeCodeLog
from vally.records.agent_logs.codex import CodexLog
from vally.records.transcript import Transcript


def build_user_line(content, **keys):
    if isinstance(content, tuple):
        content = [{"type": "text", "text": text} for text in content]
    return build_claude_line("user", content, **keys)


def build_command_line(name, arguments=""):
    return build_user_line(f"<command-name>{name}</command-name>\n<command-args>{arguments}</command-args>")


def build_queued_line(prompt, **keys):
    attachment = {"type": "queued_command", "prompt": prompt, "commandMode": "prompt", **keys}
    return {"type": "attachment", "sessionId": "s1", "attachment": attachment}


def build_call_line(call_id, name="Bash", **keys):
    message = {"id": f"message-{call_id}", "usage": {"input_tokens": 10, "output_tokens": 1}}
    block = {"type": "tool_use", "id": call_id, "name": name, "input": {"subagent_type": "Explore"}}
    return build_claude_line("assistant", [block], message, **keys)


def build_result_line(call_id, *blocks, **keys):
    return build_user_line(
        [{"type": "tool_result", "tool_use_id": call_id, "content": "ok"}, *blocks], **keys
    )


def get_prompts(trajectory):
    return get_event_values(trajectory, "user_message", "content")


def get_callers(trajectory):
    return {event.get("toolName"): event.agent_id for event in trajectory.events if event.type == "tool_call"}


PROMPT = build_user_line("Go")
ANSWER = build_claude_line("assistant", "Done")
OUTPUT = build_user_line("<local-command-stdout>ok</local-command-stdout>")
NOTIFICATION = "<task-notification>done</task-notification>\nRead the output file."
CALL = [build_call_line("c"), build_result_line("c")]
SKILL_COMMAND = "<command-message>fix</command-message>\n<command-name>/fix</command-name>\n"
PROMPT_CASES = {
    "local command": ([build_command_line("/model", "opus"), OUTPUT, PROMPT], ["Go"]),
    "local command without output": ([build_command_line("/clear"), PROMPT], ["Go"]),
    "local command during a turn": ([PROMPT, *CALL, build_command_line("/cost"), OUTPUT], ["Go"]),
    "local command before a notification": (
        [build_command_line("/cost"), OUTPUT, build_user_line(NOTIFICATION)],
        [],
    ),
    "built-in command with a response": ([build_command_line("/plan", "a fix"), OUTPUT], ["/plan a fix"]),
    "built-in command after an interruption": (
        [PROMPT, *CALL, build_user_line("[Request interrupted by user]"), build_command_line("/plan", "x")],
        ["Go", "/plan x"],
    ),
    "markup in arguments": (
        [build_user_line(f"{SKILL_COMMAND}<command-args>make a < b\n<i>hold</i></command-args>")],
        ["/fix make a < b\n<i>hold</i>"],
    ),
    "shell command": (
        [
            build_user_line("<bash-input>ls</bash-input>"),
            build_user_line("<bash-stdout>a</bash-stdout><bash-stderr></bash-stderr>"),
            PROMPT,
        ],
        ["Go"],
    ),
    "editor context": ([build_user_line(("<ide_opened_file>a</ide_opened_file>", "Go"))], ["Go"]),
    "trailing editor context": ([build_user_line(("Go", "<ide_selection>a</ide_selection>"))], ["Go"]),
    "reminder in the same block": ([build_user_line("<system-reminder>a</system-reminder>\nGo")], ["Go"]),
    "interruption": ([build_user_line(("[Request interrupted by user for tool use]", "Go"))], ["Go"]),
    "typed tag": ([build_user_line("<system-reminder> means?")], ["<system-reminder> means?"]),
    "typed markup": ([build_user_line("<task>Go</task>")], ["<task>Go</task>"]),
    "prompt from a client": ([build_user_line(NOTIFICATION, session_id="")], [NOTIFICATION]),
    "peer message": ([build_user_line("Hi", origin={"kind": "peer"})], []),
    "queued prompt": ([PROMPT, *CALL, build_queued_line("Also this")], ["Go", "Also this"]),
    "queued prompt written twice": (
        [build_queued_line("Go", source_uuid="u"), PROMPT | {"uuid": "u"}],
        ["Go"],
    ),
    "queued notification": ([build_queued_line("Done", commandMode="task-notification")], []),
    "queued peer message": ([build_queued_line("Hi", origin={"kind": "peer"})], []),
    "permission comment": ([CALL[0], build_result_line("c", {"type": "text", "text": "Go"})], ["Go"]),
    "image": ([build_user_line([{"type": "image"}])], [""]),
}


@pytest.mark.parametrize(("lines", "expected_prompts"), PROMPT_CASES.values(), ids=PROMPT_CASES)
def test_claude_prompts_contain_only_user_input(lines, expected_prompts):
    assert get_prompts(read_trajectory(*lines, ANSWER)) == expected_prompts


def test_claude_local_commands_are_system_events_outside_wall_time():
    trajectory = read_trajectory(
        build_user_line("<bash-input>ls</bash-input>", timestamp="2026-03-01T08:00:00Z"),
        PROMPT | {"timestamp": "2026-03-01T10:00:00Z"},
        ANSWER | {"timestamp": "2026-03-01T10:00:02Z"},
        build_command_line("/exit") | {"timestamp": "2026-03-01T12:00:00Z"},
    )

    assert get_event_values(trajectory, "system", "message") == ["!ls", "/exit"]
    assert trajectory.metrics.wall_time_ms == 2000


def test_claude_repeated_lines_count_once():
    boundary = {"type": "system", "subtype": "compact_boundary"}
    lines = [line | {"uuid": str(index)} for index, line in enumerate([PROMPT, *CALL, boundary])]

    trajectory = read_trajectory(*lines, *lines, PROMPT | {"uuid": "new"})

    assert get_prompts(trajectory) == ["Go", "Go"]
    assert trajectory.metrics.tool_call_count == 1
    assert get_event_values(trajectory, "system", "eventType") == ["compaction"]


def test_claude_fork_usage_excludes_inherited_lines():
    trajectory = read_trajectory(build_call_line("a", forkedFrom={"sessionId": "s0"}), build_call_line("b"))

    assert trajectory.metrics.token_usage.total_tokens == 11
    assert trajectory.metrics.tool_call_count == 2


def test_claude_progress_line_has_subagent_call():
    data = {"type": "agent_progress", "message": build_call_line("b", "Edit")}

    trajectory = read_trajectory(
        build_call_line("a", "Agent"), {"type": "progress", "parentToolUseID": "a", "data": data}
    )

    assert get_callers(trajectory) == {"Agent": None, "Edit": "Explore"}


def build_shutdown_line(request_count, **keys):
    usage = {"inputTokens": 1000 * request_count, "outputTokens": 100 * request_count}
    metrics = {"requests": {"count": request_count}, "usage": usage, "totalNanoAiu": request_count}
    return build_copilot_line("session.shutdown", modelMetrics={"m": metrics}, **keys)


RESPONSE = build_copilot_line("assistant.message", content="Done")
RESUME = build_copilot_line("session.resume")
REQUEST = build_copilot_line(
    "session.usage_record",
    usage={"model": "m", "inputTokens": 1000, "outputTokens": 100, "copilotUsage": {"totalNanoAiu": 1}},
)
USAGE_CASES = {
    "continued": ([RESUME, RESPONSE, build_shutdown_line(3)], 3),
    "continued without requests": ([RESUME, build_shutdown_line(2)], 2),
    "repeated shutdown": ([build_shutdown_line(2)], 2),
    "restarted, lower": ([RESUME, RESPONSE, build_shutdown_line(1)], 3),
    "restarted, equal": ([RESUME, RESPONSE, RESPONSE, build_shutdown_line(2)], 4),
    "restarted, higher": ([RESUME, *[RESPONSE] * 5, build_shutdown_line(5)], 7),
    "recorded requests": (
        [RESUME, REQUEST, RESPONSE, build_shutdown_line(3, accountingSnapshot={"a": 1})],
        3,
    ),
    "killed": ([RESUME, REQUEST, RESPONSE], 3),
}


@pytest.mark.parametrize(("lines", "request_count"), USAGE_CASES.values(), ids=USAGE_CASES)
def test_copilot_requests_count_once(lines, request_count):
    usage = read_trajectory(RESPONSE, RESPONSE, build_shutdown_line(2), *lines).metrics.token_usage

    assert usage.total_tokens == 1100 * request_count
    assert usage.cost["amount"] == request_count


@pytest.mark.parametrize(
    ("keys", "is_prompt"),
    [
        ({}, True),
        ({"source": "user"}, True),
        ({"source": "command-review"}, True),
        ({"source": "skill-pdf"}, False),
        ({"source": "system"}, False),
        ({"source": "agent-7"}, False),
        ({"isAutopilotContinuation": True}, False),
    ],
)
def test_copilot_prompts_contain_only_user_input(keys, is_prompt):
    trajectory = read_trajectory(build_copilot_line("user.message", content="Go", **keys))

    assert get_prompts(trajectory) == ["Go"] * is_prompt


def test_copilot_repeated_event_counts_once():
    call = build_copilot_line("tool.execution_start", toolCallId="c", toolName="bash") | {"id": "1"}

    assert read_trajectory(call, call).metrics.tool_call_count == 1


def test_copilot_user_shell_command_is_not_agent_tool_call():
    call = {"toolCallId": "c", "toolName": "local_shell", "arguments": {"command": "ls"}}
    types = ("tool.user_requested", "tool.execution_start", "tool.execution_complete")

    events = read_trajectory(RESUME, *(build_copilot_line(type, **call) for type in types)).events

    assert [event.data for event in events] == [{"eventType": "user_command", "message": "!ls"}]


@pytest.mark.parametrize(("agent_id", "expected_id"), [(None, "explore"), ("agent-1", "agent-1")])
def test_copilot_parent_tool_call_id_marks_subagent(agent_id, expected_id):
    skill_call = {"toolCallId": "b", "toolName": "skill", "arguments": {"skill": "pdf"}}

    trajectory = read_trajectory(
        build_copilot_line("tool.execution_start", toolCallId="a", toolName="task"),
        build_copilot_line("subagent.started", agent_id, toolCallId="a", agentName="explore"),
        build_copilot_line("tool.execution_start", **skill_call, parentToolCallId="a"),
        build_copilot_line("skill.invoked", name="pdf"),
        build_copilot_line("tool.execution_complete", toolCallId="b"),
        build_copilot_line("assistant.message", content="Found", parentToolCallId="a"),
    )

    assert [event.agent_id for event in trajectory.events] == [None, *[expected_id] * 4]


def test_copilot_skill_reference_is_an_activation():
    trajectory = read_trajectory(
        RESUME,
        build_copilot_line("skill.invoked", name="pdf", content="Text"),
        build_copilot_line(
            "skill.invoked_ref", name="pdf", contentId=f"sha256:{sha256(b'Text').hexdigest()}"
        ),
    )

    assert get_event_values(trajectory, "skill_activation", "content") == ["Text", "Text"]


def test_claude_subagent_files_are_read_with_the_log(tmp_path):
    directory = tmp_path / "s1" / "subagents"
    directory.mkdir(parents=True)
    (directory / "agent-a1.jsonl").write_text(json.dumps(build_call_line("b", "Edit", isSidechain=True)))
    interrupted_call = build_call_line(
        "c", "Write", isSidechain=True, agentId="a2", timestamp="2026-03-01T10:00:00Z"
    )
    (directory / "agent-a2.jsonl.gz").write_bytes(gzip.compress(json.dumps(interrupted_call).encode()))
    (directory / "agent-aprompt_suggestion-3.jsonl").write_text(json.dumps(build_call_line("d", "Read")))
    lines = build_call_line("a", "Agent"), build_result_line("a", toolUseResult={"agentId": "a1"}), ANSWER

    trajectory = read_trajectory(*lines, path=tmp_path / "s1.jsonl.zst")

    assert get_callers(trajectory) == {"Agent": None, "Edit": "Explore", "Write": "a2"}
    assert trajectory.output == "Done"
    assert trajectory.events[-1].timestamp is None


def test_invalid_claude_subagent_file_is_an_error(tmp_path):
    (tmp_path / "s1" / "subagents").mkdir(parents=True)
    (tmp_path / "s1" / "subagents" / "agent-a1.jsonl").write_text('{"type": "us')

    with pytest.raises(RecordError, match=r"agent-a1\.jsonl: line 1: "):
        read_trajectory(PROMPT, path=tmp_path / "s1.jsonl")


@pytest.mark.parametrize("log_class", [ClaudeCodeLog, CodexLog])
def test_log_reader_is_freed_without_garbage_collection(log_class):
    reference = weakref.ref(log_class(Transcript("agent")))

    assert reference() is None
