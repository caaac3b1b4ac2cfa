"""The markdown report, for a pull request or `$GITHUB_STEP_SUMMARY`. Microsoft Vally's users parse it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import override

from transports.journal import replace_file
from vally.engine.aggregates import CaseAggregate, PlanAggregate
from vally.engine.plan import Case, Plan, PlannedTrial
from vally.engine.reporter import Reporter
from vally.engine.storage.run_directory import MARKDOWN_FILE
from vally.records.results import RunSummary, TrialResult
from vally.reports.markdown_cells import EMPTY_CELL, build_cells, get_verdict_symbol
from vally.reports.markdown_text import escape_markdown, format_code_span, format_markup_table
from vally.reports.stored_summary import ResultSummary
from vally.reports.summary import find_summarized_plans, summarize_run
from vally.reports.summary_text import format_summary_markdown, format_unmet_conditions
from vally.reports.tables import build_stimulus_row, format_eval_notes, format_run_notes
from vally.reports.trials import EXECUTION_ERROR_PREFIX
from vally.support.clock import get_timestamp
from vally.support.secrets import Secrets

# GitHub drops a step summary over 1 MiB.
_MAX_REPORT_BYTES = 1_000_000
_MAX_MESSAGE_COUNT = 50
#: The columns that are omitted if all their cells are empty.
_OPTIONAL_HEADINGS = ("Environment", "Skills")


class MarkdownReport(Reporter):
    """A reporter that writes `eval-results.md`."""

    saves_results = True

    def __init__(self) -> None:
        self._skill_counts: defaultdict[Case, Counter[str]] = defaultdict(Counter)
        self._summarized_plans: set[Plan] = set()

    @override
    async def handle_run_start(self) -> None:
        self._summarized_plans = find_summarized_plans(self.run.plans)

    @override
    async def handle_result(self, trial: PlannedTrial, result: TrialResult) -> None:
        if trial.plan in self._summarized_plans:
            return
        if (
            metrics := result.trajectory and result.trajectory.metrics
        ) and metrics.skill_activation_breakdown:
            self._skill_counts[trial.case].update(metrics.skill_activation_breakdown)

    @override
    def update_summary(self, summary: RunSummary) -> None:
        summary.markdown_path = str(self.run.directory.path / MARKDOWN_FILE)

    @override
    async def handle_run_finish(self, summary: RunSummary) -> None:
        self._write_report(list(self.run.aggregates.values()), summarize_run(self.run))

    def write_report(
        self, aggregates: Sequence[PlanAggregate], summary: ResultSummary, preamble: str
    ) -> None:
        """Replace the report with the markdown `preamble`, then `summary` and only `aggregates`."""
        self._write_report(aggregates, summary, [preamble])

    def _write_report(
        self, aggregates: Sequence[PlanAggregate], result_summary: ResultSummary, preamble: Sequence[str] = ()
    ) -> None:
        lines = [*preamble, *format_report_header(result_summary)]
        if label := self.run.directory.manifest.label:
            lines.append(f"Label: {escape_markdown(label)}\n")
        # Before the tables, so that truncation at `_MAX_REPORT_BYTES` drops no eval's verdict.
        if len(aggregates) > 1:
            lines += (f"- {_format_eval_verdict(aggregate)}" for aggregate in aggregates)
            lines.append("")
        secrets = self.run.session.services.secrets
        lines += format_eval_sections(aggregates, result_summary, self._skill_counts, secrets)
        if diagnostics := [
            diagnostic for diagnostic in self.run.session.diagnostics if diagnostic.severity != "note"
        ]:
            lines += [
                "#### ⚠️ Warnings\n",
                *(f"- {escape_markdown(str(diagnostic))}" for diagnostic in diagnostics[:_MAX_MESSAGE_COUNT]),
                "",
            ]
        lines += (f"{escape_markdown(note)}\n" for note in format_run_notes(self.run))
        replace_file(self.run.directory.path / MARKDOWN_FILE, encode_report(lines))


def format_report_header(summary: ResultSummary) -> Iterator[str]:
    """Yield the first lines of a report: the verdict of `summary`, and its unmet conditions."""
    yield "## Eval Results\n"
    yield f"**Verdict: {summary.verdict.upper()}**\n"
    yield from (f"{escape_markdown(line, 600)}\n" for line in format_unmet_conditions(summary))
    yield f"> Timestamp: {get_timestamp()}\n"


def encode_report(lines: Iterable[str]) -> bytes:
    """Return `lines` as UTF-8, truncated to the size of a step summary."""
    text = "\n".join(lines).encode(errors="replace")
    if len(text) <= _MAX_REPORT_BYTES:
        return text
    return text[: text.rfind(b"\n", 0, _MAX_REPORT_BYTES)] + b"\n\nThe rest is cut, to fit a step summary.\n"


def format_eval_sections(
    aggregates: Sequence[PlanAggregate],
    summary: ResultSummary,
    skill_counts: Mapping[Case, Mapping[str, int]],
    secrets: Secrets,
) -> Iterator[str]:
    """Yield the markdown lines of the large evals in `summary`, then a section for each other aggregate."""
    yield from format_summary_markdown(summary)
    summarized_plans = find_summarized_plans([aggregate.plan for aggregate in aggregates])
    for number, aggregate in enumerate(aggregates, 1):
        if aggregate.plan not in summarized_plans:
            if number > 1:
                yield "<hr>\n"
            footnote_prefix = f"s{number}-" if len(aggregates) > 1 else ""
            yield from _format_eval_section(aggregate, footnote_prefix, skill_counts, secrets)


def _format_eval_section(
    aggregate: PlanAggregate,
    footnote_prefix: str,
    skill_counts: Mapping[Case, Mapping[str, int]],
    secrets: Secrets,
) -> Iterator[str]:
    """Yield the markdown lines of one eval: its verdict, table, footnotes and skipped stimuli.

    Args:
        aggregate: The results of the eval.
        footnote_prefix: Makes the footnote labels unique in the document.
        skill_counts: The activations of each skill, by case.
        secrets: Masked in the graders' names, which quote their config.
    """
    plan = aggregate.plan
    qualifiers = [name for name in (plan.variant if plan.experiment else None, plan.model) if name]
    title = escape_markdown(plan.name) + "".join(f" [{escape_markdown(name)}]" for name in qualifiers)
    yield f"### {title} ({escape_markdown(str(plan.path))})\n"
    yield " ".join([f"{_format_eval_verdict(aggregate)}.", *format_eval_notes(aggregate)]) + "\n"
    if plan.error:
        yield f"❌ It could not start: {escape_markdown(plan.error, 2000)}\n"
    if cases := [case for case in aggregate.cases if not case.skip_reason]:
        yield from _format_stimulus_table(aggregate, cases, footnote_prefix, skill_counts, secrets)
    if skipped_cases := [case for case in aggregate.cases if case.skip_reason]:
        yield f"#### ↷ Skipped stimuli ({len(skipped_cases)})\n"
        for case in skipped_cases[:_MAX_MESSAGE_COUNT]:
            yield f"- {format_code_span(case.stimulus.name)} — {escape_markdown(case.skip_reason or '')}"
        yield ""
    settings = {"Model": plan.model, "Executor": plan.executor_name if plan.agent else None}
    if labels := [f"{key}: {escape_markdown(value)}" for key, value in settings.items() if value]:
        yield f"> {' | '.join(labels)}\n"


def _format_eval_verdict(aggregate: PlanAggregate) -> str:
    return f"**{escape_markdown(aggregate.plan.title)}**: {aggregate.verdict.upper()}"


def _format_stimulus_table(
    aggregate: PlanAggregate,
    cases: list[Case],
    footnote_prefix: str,
    skill_counts: Mapping[Case, Mapping[str, int]],
    secrets: Secrets,
) -> Iterator[str]:
    has_several_runs = any(case.trials.count > 1 for case in cases)
    rows: list[dict[str, str]] = []
    footnotes: list[str] = []
    for case in cases:
        case_aggregate = aggregate.cases[case]
        summary = build_stimulus_row(case, case_aggregate)
        cells = build_cells(
            case.load_row(),
            case_aggregate,
            skill_counts.get(case, {}),
            secrets,
            has_several_runs=has_several_runs,
        )
        cells["Verdict"] = get_verdict_symbol(case, case_aggregate, summary.verdict)
        if notes := [*_list_failure_notes(case_aggregate), *map(escape_markdown, summary.notes)]:
            label = f"[^{footnote_prefix}{len(footnotes) + 1}]"
            cells["Verdict"] += f" {label}"
            footnotes.append(f"{label}: {'; '.join(notes)}")
        rows.append(cells)
    headings = [
        heading
        for heading in rows[0]
        if heading not in _OPTIONAL_HEADINGS or any(row[heading] != EMPTY_CELL for row in rows)
    ]
    yield from format_markup_table(headings, ([row[heading] for heading in headings] for row in rows))
    if footnotes:
        yield from (*footnotes, "")


def _list_failure_notes(aggregate: CaseAggregate) -> Iterator[str]:
    """Yield the escaped failed graders, first failure reason and first truncation notice of `aggregate`."""
    if not aggregate.counts:
        yield "It did not run"
    if not (notes := aggregate.notes):
        return
    if names := notes.failed_grader_names:
        yield f"Failed grader(s): {', '.join(map(format_code_span, names))}"
    if reason := notes.first_failure_reason:
        is_grader_evidence = any(reason.startswith(f"{name}: ") for name in names)
        yield escape_markdown(reason if is_grader_evidence else EXECUTION_ERROR_PREFIX + reason)
    if notes.first_truncation_notice:
        yield escape_markdown(notes.first_truncation_notice)
