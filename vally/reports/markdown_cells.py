"""The cells of a stimulus's row in the markdown report. Headings and symbols match Microsoft Vally's."""

from collections import Counter
from collections.abc import Mapping

from vally.engine.aggregates import CaseAggregate, MetricName
from vally.engine.plan import Case
from vally.records.results import Verdict
from vally.reports.markdown_text import escape_markdown, format_code_span
from vally.reports.tables import compute_median
from vally.stats.rates import pass_at_k, pass_to_the_k
from vally.support.secrets import Secrets
from vally.support.text import format_count

EMPTY_CELL = "—"
_METRIC_HEADINGS: dict[MetricName, str] = {
    "duration": "Duration",
    "tokens": "Tokens",
    "turns": "Turns",
    "tools": "Tool Calls",
}


def build_cells(
    case: Case,
    aggregate: CaseAggregate,
    skill_counts: Mapping[str, int],
    secrets: Secrets,
    *,
    has_several_runs: bool,
) -> dict[str, str]:
    """Return the cells of `case` by heading, in column order and without the verdict.

    Args:
        case: The stimulus and its graders.
        aggregate: The results of its trials.
        skill_counts: The number of activations of each skill in those trials.
        secrets: Masked in the graders' names.
        has_several_runs: Whether the table has pass@k and pass^k, and labels its metrics as medians.
    """
    rated_count, passed_count = aggregate.pass_counts.rated_count, aggregate.pass_counts.passed
    skills = [
        format_code_span(name) + (f" ({count}\N{MULTIPLICATION SIGN})" if count > 1 else "")
        for name, count in skill_counts.items()
    ]
    cells = {
        "Stimulus": escape_markdown(case.stimulus.name),
        "Environment": _format_environment(case),
        "Skills": ", ".join(skills),
        "Graders": _format_graders(case, aggregate, secrets),
        "Pass Rate": f"{passed_count}/{rated_count}" if rated_count else "",
    }
    for heading, estimate in (("pass@k", pass_at_k), ("pass^k", pass_to_the_k)) if has_several_runs else ():
        cells[heading] = f"{estimate(rated_count, passed_count, rated_count):.1%}" if rated_count else ""
    for name, heading in _METRIC_HEADINGS.items():
        values = aggregate.get_metric_values(name)
        format_value = _format_duration if name == "duration" else "{:,.0f}".format
        cells[f"{heading} (median)" if has_several_runs else heading] = (
            format_value(compute_median(values)) if values else ""
        )
    return {heading: cell or EMPTY_CELL for heading, cell in cells.items()}


def get_verdict_symbol(case: Case, aggregate: CaseAggregate, verdict: Verdict) -> str:
    """Return the symbol for the `verdict` of `case`. A stimulus that did not run counts as failed."""
    if verdict == "error" or not aggregate.counts:
        return "❌"
    is_flaky = aggregate.counts["passed"] and not aggregate.compute_gate_verdict(case)
    if verdict == "failed":
        return "🟡" if is_flaky else "❌"
    return {"passed": "✅", "inconclusive": "🟡"}.get(verdict, EMPTY_CELL)


def _format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    return "{}m {:02}s".format(*divmod(round(seconds), 60))


def _format_graders(case: Case, aggregate: CaseAggregate, secrets: Secrets) -> str:
    failure_counts = Counter(dict(enumerate(aggregate.totals.grader_failure_counts)))
    # A trial with a grader error has metrics but is not judged.
    measured_count = len(aggregate.get_metric_values("duration")) - aggregate.counts["ungraded"]
    if not (graded_count := max(aggregate.judged_count, measured_count, *failure_counts.values())):
        return ""
    return "<br>".join(
        f"{'❌' if failure_counts[index] else '✅'} {escape_markdown(secrets.mask(name))} "
        f"{graded_count - failure_counts[index]}/{graded_count}"
        for index, name in enumerate(case.graders.result_names)
    )


def _format_environment(case: Case) -> str:
    """Return the number of each kind of setup entry. Their text is omitted, since it can contain secrets."""
    environment = case.environment
    counts = {
        "file": len(environment.files),
        "command": len(environment.commands),
        "MCP server": len(environment.mcp_servers),
        "skill": len(environment.skills or ()),
        "env var": len(environment.env),
    }
    labels = [format_count(count, noun) for noun, count in counts.items() if count]
    return " · ".join(["git", *labels] if environment.git else labels)
