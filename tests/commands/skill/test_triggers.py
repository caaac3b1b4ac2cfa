import json
import math

import pytest

from tests.commands.skill.test_eval import build_agent_flags
from tests.git_commands import run_git
from vally.commands.skill.triggers import QueryOutcome, load_queries, summarize_triggers
from vally.errors import UserError
from vally.records.pass_counts import PassCounts

ACTIVATION = {"type": "skill_activation", "data": {"name": "charts"}}
AGENT = f"""case $(cat) in
  *plot*) echo '{json.dumps({"output": "ok", "events": [ACTIVATION]})}' ;;
  *) echo '{json.dumps({"output": "ok", "events": [{"type": "turn_end", "data": {}}]})}' ;;
esac"""


def test_triggers_command_reports_precision_recall_and_misclassified_queries(skill):
    queries = {
        "plot sales": True,
        "plot costs": True,
        "graph it": True,
        "plot of Hamlet": False,
        "hello": False,
    }
    skill.project.write(
        "charts/evals/triggers.json",
        [{"query": query, "should_trigger": expected} for query, expected in queries.items()],
    )

    result = skill.run_action("triggers", *build_agent_flags(AGENT), "--runs", "2", "--require-pass")

    assert result.exit_code == 1
    assert "Precision: 67% of its activations were right (95% interval" in result.stdout
    assert "Recall: 67% of the trials that needed the skill activated it (95% interval" in result.stdout
    assert "Should trigger, but did not:\n  2/2  graph it\n" in result.stdout
    assert "Should not trigger, but did:\n  2/2  plot of Hamlet\n" in result.stdout


def test_agent_without_events_produces_errors_and_no_rates(skill):
    skill.project.write("queries.json", [{"query": "hello", "should_trigger": False}])

    result = skill.run_action(
        "triggers", *build_agent_flags("echo ok"), "--queries", "queries.json", "--runs", "1"
    )

    assert result.exit_code == 1
    assert "Precision: unknown." in result.stdout
    assert "recorded only the agent's answer" in result.stdout


def test_agent_errors_lower_precision_and_recall():
    counts = PassCounts(passed=1, agent_errors=1)
    summary = summarize_triggers("s", [QueryOutcome("a", True, counts), QueryOutcome("b", False, counts)])
    assert summary.precision.value == 0.5
    assert summary.recall.value == 0.5


def test_precision_is_unknown_without_a_negative_query():
    assert math.isnan(
        summarize_triggers("s", [QueryOutcome("a", True, PassCounts(passed=3))]).precision.value
    )


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([], "no queries"),
        ([{"query": "a"}], "should_trigger"),
        ([{"query": " ", "should_trigger": True}], "query"),
    ],
)
def test_invalid_queries_are_rejected(project, queries, message):
    with pytest.raises(UserError, match=message):
        load_queries(project.write("queries.json", queries))


def test_eval_repeats_cases_against_the_skill_of_a_git_ref(skill):
    skill.write_cases(assertions=[{"type": "contains", "value": "labels"}], files=["SKILL.md"])
    for arguments in (["init", "-b", "main"], ["add", "charts"], ["commit", "-m", "base"]):
        run_git(skill.project.root, *arguments)
    skill.project.write("charts/SKILL.md", "---\nname: charts\n---\nDraw charts with labels.")
    flags = build_agent_flags("cat SKILL.md charts/SKILL.md")

    result = skill.run_action("eval", *flags, "--runs", "2", "--baseline", "main")

    assert "Old skill" in result.stdout
    summary = skill.read_result("grading-summary.json")
    assert (summary["with_skill"]["passed"], summary["without_skill"]["failed"]) == (2, 2)
    old_runs = skill.results / "iteration-1/eval-1/old_skill"
    assert (old_runs / "run-2/outputs/response.txt").read_text().count("Draw charts.") == 2

    assert skill.run_action("eval", "--resume", "--rerun", "failed").exit_code == 0
    assert sorted(path.name for path in old_runs.glob("run-*")) == ["run-1", "run-2"]
    assert skill.run_action("grade").exit_code == 0
    assert skill.read_result("grading-summary.json") == summary
