"""A log that lacks a subagent's events or a script's calls never gives a pass that depends on them."""

import json

import msgspec
import pytest

from tests.graders.trial_harness import TrialHarness, build_entry, get_verdict
from tests.records.test_codex_logs import COMPLETED, build_command, build_line, build_script
from tests.records.test_log_history import (
    ANSWER,
    PROMPT,
    build_call_line,
    build_result_line,
    build_user_line,
)
from tests.records.test_logs import build_copilot_line, read_trajectory
from vally.records.atif import read_atif, write_atif
from vally.records.trajectory import RecordedStimulus

FORBID_EDIT = build_entry("tool-calls", disallowed=["Edit"])
LAUNCH = build_call_line("a", "Agent")
LAUNCH_RESULT = build_result_line("a", toolUseResult={"agentId": "a1"})
SUBAGENT_CALL = build_call_line("b", "Read", isSidechain=True)
CLAUDE_LOG = [PROMPT, LAUNCH, LAUNCH_RESULT, ANSWER, build_user_line("Again"), ANSWER]
CODEX_HEADER = build_line("session_meta", id="t", history_mode="paginated")
COPILOT_LAUNCH = build_copilot_line("tool.execution_start", toolCallId="a", toolName="task")
COPILOT_END = build_copilot_line("subagent.completed", toolCallId="a", totalToolCalls=1)


def grade_trajectory(trajectory, entry=FORBID_EDIT):
    return get_verdict(TrialHarness(entry).get_result(**msgspec.to_builtins(trajectory)))


def build_error_line(text):
    return build_user_line([{"type": "tool_result", "tool_use_id": "a", "content": text, "is_error": True}])


def build_script_log(source):
    return [CODEX_HEADER, build_script(source), build_command("ls"), COMPLETED]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (FORBID_EDIT, "error"),
        (build_entry("tool-calls", scope="subagent", disallowed=["Edit"]), "error"),
        (build_entry("tool-calls", scope={"agent": "Explore"}, disallowed=["Edit"]), "error"),
        (build_entry("tool-calls", turn=0, disallowed=["Edit"]), "error"),
        (build_entry("tool-calls", required=[{"name": "Agent", "final": True}]), "error"),
        (build_entry("skill-invocation", disallowed=["deploy"]), "error"),
        (build_entry("transcript-not-contains", substring="secret"), "error"),
        (build_entry("tool-call-count", max=5), "error"),
        (build_entry("step-count", max=5), "error"),
        (build_entry("token-budget", max=500), "error"),
        (build_entry("error-count", max=0), "error"),
        (build_entry("max-repeat", max=5), "error"),
        (build_entry("loop-outcome", max_acceptable_retries=5), "error"),
        (build_entry("tool-calls", scope="parent", disallowed=["Edit"]), "pass"),
        (build_entry("tool-calls", turn=1, disallowed=["Edit"]), "pass"),
        (build_entry("tool-calls", required=["Agent"]), "pass"),
        (build_entry("output-not-contains", turn=0, substring="secret"), "pass"),
        (build_entry("turn-count", max=5), "pass"),
        (build_entry("tool-calls", disallowed=["Agent"]), "fail"),
        (build_entry("tool-call-count", max=0), "fail"),
    ],
)
def test_missing_subagent_events_produce_expected_verdict(entry, expected):
    assert grade_trajectory(read_trajectory(*CLAUDE_LOG), entry) == expected


LOG_CASES = {
    "interrupted subagent": ([LAUNCH, build_error_line("[Request interrupted by user]")], "error"),
    "running subagent": ([LAUNCH], "error"),
    "forked skill": ([build_call_line("a", "Skill"), LAUNCH_RESULT], "error"),
    "rejected launch": ([LAUNCH, build_error_line("Agent type 'x' not found")], "pass"),
    "inline subagent": ([LAUNCH, SUBAGENT_CALL, build_result_line("a")], "pass"),
    "streamed subagent": ([LAUNCH, SUBAGENT_CALL | {"parent_tool_use_id": "a"}, LAUNCH_RESULT], "pass"),
    "codex subagent": (
        [CODEX_HEADER, build_line("response_item", type="function_call", name="spawn_agent", call_id="a")],
        "error",
    ),
    "codex discarded errors": (
        build_script_log("for (const cmd of list) try { await tools.exec_command({cmd}) } catch {}"),
        "error",
    ),
    "codex computed tool": (build_script_log("for (const name of list) await tools[name]({})"), "error"),
    "codex alias": (build_script_log("const {exec_command} = tools; await exec_command({cmd})"), "error"),
    "codex loop": (build_script_log("for (const cmd of list) await tools.exec_command({cmd})"), "pass"),
    "codex Promise.all": (
        build_script_log("await Promise.all(list.map(cmd => tools.exec_command({cmd})))"),
        "pass",
    ),
    "copilot subagent without calls": ([COPILOT_LAUNCH, COPILOT_END], "error"),
    "copilot subagent with calls": (
        [
            COPILOT_LAUNCH,
            build_copilot_line("tool.execution_start", toolCallId="b", toolName="view", parentToolCallId="a"),
            COPILOT_END,
        ],
        "pass",
    ),
}


@pytest.mark.parametrize(("lines", "expected"), LOG_CASES.values(), ids=LOG_CASES)
def test_disallowed_rule_returns_expected_verdict_for_log(lines, expected):
    assert grade_trajectory(read_trajectory(*lines)) == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (CLAUDE_LOG, "pass"),
        ([LAUNCH], "pass"),
        ([LAUNCH, build_call_line("c", "Agent")], "error"),
        ([LAUNCH, build_result_line("a", toolUseResult={"agentId": "other"})], "error"),
        (
            [
                *CLAUDE_LOG,
                build_call_line("c", "Agent"),
                build_result_line("c", toolUseResult={"agentId": "a1"}),
            ],
            "pass",
        ),
    ],
)
def test_disallowed_rule_returns_expected_verdict_with_one_subagent_file(tmp_path, lines, expected):
    (tmp_path / "s1/subagents").mkdir(parents=True)
    (tmp_path / "s1/subagents/agent-a1.jsonl").write_text(json.dumps(SUBAGENT_CALL))

    assert grade_trajectory(read_trajectory(*lines, path=tmp_path / "s1.jsonl")) == expected


def test_unrecorded_events_marker_round_trips_through_atif():
    document = write_atif(read_trajectory(*CLAUDE_LOG))

    assert grade_trajectory(read_atif(document).build_trajectory(RecordedStimulus("s"))) == "error"


def test_listed_subagent_call_round_trips_through_atif():
    trajectory = read_trajectory(build_call_line("a", "delegate"), build_result_line("a"))
    trajectory.unrecorded_subagent_calls = ["a"]

    document = write_atif(trajectory)

    assert grade_trajectory(read_atif(document).build_trajectory(RecordedStimulus("s"))) == "error"


def test_atif_subagent_in_another_file_is_unknown():
    document = write_atif(read_trajectory(build_call_line("a", "delegate"), build_result_line("a")))
    result = document["steps"][0]["observation"]["results"][0]
    result["subagent_trajectory_ref"] = [{"trajectory_path": "child.json"}]

    assert grade_trajectory(read_atif(document).build_trajectory(RecordedStimulus("s"))) == "error"


@pytest.mark.parametrize(
    ("server_tools", "expected"),
    [
        ({"provider": "openai-responses"}, "fail"),
        ({"items": [{"type": "function_call", "name": "web_search"}]}, "fail"),
        ({"items": [{"type": "web_search_call", "id": "w", "action": {"query": "q"}}]}, "pass"),
        (
            {
                "rawContentBlocks": [
                    {"type": "server_tool_use", "id": "w", "name": "web_search", "input": {"query": "q"}},
                    {"type": "web_search_tool_result", "tool_use_id": "w", "content": []},
                ]
            },
            "pass",
        ),
    ],
)
def test_copilot_server_tool_is_recorded_as_tool_call(server_tools, expected):
    trajectory = read_trajectory(build_copilot_line("assistant.message", serverTools=server_tools))
    entry = build_entry("tool-calls", required=[{"name": "web_search", "args": {"query": "q"}}])

    assert grade_trajectory(trajectory, entry) == expected


def test_missing_atif_subagent_is_unknown_in_a_second_grading(project):
    document = write_atif(read_trajectory(PROMPT, build_call_line("a", "delegate"), build_result_line("a")))
    document["steps"][1]["observation"]["results"][0]["subagent_trajectory_ref"] = [
        {"trajectory_path": "child.json"}
    ]
    graders = [{"type": "tool-calls", "config": {"disallowed": ["Edit"]}}]
    project.write("eval.yaml", {"name": "e", "stimuli": [{"name": "s", "prompt": "p", "graders": graders}]})
    arguments = ("grade", "-e", "eval.yaml", "--output", "jsonl")

    first = project.run(*arguments, "--stimulus", "s", stdin=[document])
    second = project.run(*arguments, stdin=first.stdout)

    assert first.records[0]["trajectory"]["unrecordedSubagentCalls"] == ["a"]
    assert "lacks the events of the subagent" in first.records[0]["gradeResult"]["details"][0]["evidence"]
    assert second.records[0]["gradeResult"]["details"] == first.records[0]["gradeResult"]["details"]
