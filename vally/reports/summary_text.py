"""A `ResultSummary` as console lines and as markdown, which share their cells."""

from collections.abc import Iterable, Iterator

from vally.records.results import Verdict
from vally.reports.markdown_text import escape_markdown, format_markup_table, format_table
from vally.reports.pass_rates import MAX_LABEL_CHARS, RATE_HEADINGS
from vally.reports.stored_summary import EvalResults, Level, ModelSummary, ResultSummary, SummarySection
from vally.reports.summary import MAX_LISTED_STIMULUS_COUNT
from vally.reports.tables import EMPTY_CELL
from vally.reports.terminal import Line, Span, align_table
from vally.reports.trials import VERDICT_STYLES
from vally.support.durations import format_duration
from vally.support.text import escape_invisible_characters, format_count, to_single_line

_MAX_REASON_CHARS = 300
_MAX_NOTE_CHARS = 2000
LEVEL_STYLES: dict[Level, str] = {"info": "bold", "success": "green", "warning": "yellow", "error": "red"}
_CELL_STYLES = {"PASS": "green", "FAIL": "red"}
_FAILURE_SYMBOLS: dict[str, str] = {"error": "❌ ", "failed": "❌ ", "inconclusive": "🟡 "}


def _list_figure_headings(results: EvalResults) -> list[str]:
    estimates = [f"pass@{results.k}", f"pass^{results.k}"] if results.k else []
    return ["Model", *RATE_HEADINGS, *estimates, "Cost", "Median time", "p95 time", "Verdict"]


def _format_figures(results: EvalResults, model: ModelSummary) -> list[str]:
    """Return the cells of `model` for `_list_figure_headings`, without the verdict."""
    estimates = (model.pass_at_k, model.pass_to_the_k) if results.k else ()
    return [
        to_single_line(model.label, MAX_LABEL_CHARS),
        *model.pass_rate.format_cells(),
        *(EMPTY_CELL if estimate is None else f"{estimate:.1%}" for estimate in estimates),
        EMPTY_CELL if model.cost_usd is None else f"${model.cost_usd:,.4f}",
        *(
            EMPTY_CELL if seconds is None else format_duration(seconds)
            for seconds in (model.median_seconds, model.p95_seconds)
        ),
    ]


def _build_tag_table(results: EvalResults) -> tuple[list[str], list[list[str]]]:
    """Return the headings and rows of the rates by tag, with one row for each tag and model."""
    has_several_models = len(results.models) > 1
    rows = [
        [
            to_single_line(f"{tag.key}={tag.value}", MAX_LABEL_CHARS),
            *[to_single_line(model.label, MAX_LABEL_CHARS)] * has_several_models,
            *rate.format_cells(),
        ]
        for tag in results.tags
        for model, rate in zip(results.models, tag.rates, strict=True)
    ]
    return ["Tag", *["Model"] * has_several_models, *RATE_HEADINGS], rows


def _iterate_notes(results: EvalResults) -> Iterator[str]:
    for model in results.models:
        yield from (f"{model.label}: {note}" for note in model.notes)
    for key, count in results.omitted_tag_counts.items():
        yield f"The rates by tag omit {format_count(count, 'value')} of {key}."


def _format_failure_count(model: ModelSummary) -> str:
    stimuli = format_count(model.failure_count, "stimulus", "stimuli")
    if model.failure_count > len(model.first_failures):
        return f"{model.label}: {len(model.first_failures)} of the {stimuli} that did not pass"
    return f"{model.label}: {stimuli} did not pass"


def _list_large_evals(summary: ResultSummary) -> list[EvalResults]:
    return [results for results in summary.evals if results.stimulus_count > MAX_LISTED_STIMULUS_COUNT]


def format_unmet_conditions(summary: ResultSummary) -> list[str]:
    """Return a line for each unmet condition of `summary`."""
    return [f"Not met: {escape_invisible_characters(condition)}" for condition in summary.unmet_conditions]


def format_verdict_lines(summary: ResultSummary) -> Iterator[Line]:
    """Yield the unmet conditions of `summary`, after its verdict unless every eval has that verdict."""
    lines: list[Line] = list(format_unmet_conditions(summary))
    if any(model.verdict != summary.verdict for results in summary.evals for model in results.models):
        lines.insert(0, [(f"Verdict: {summary.verdict.upper()}", "bold")])
    yield from ["", *lines] if lines else ()


def format_section_lines(sections: Iterable[SummarySection]) -> Iterator[Line]:
    """Yield the console lines of `sections`, with an empty line between them."""
    for index, section in enumerate(sections):
        if index:
            yield ""
        yield [(escape_invisible_characters(section.title), LEVEL_STYLES[section.level])]
        rows: list[list[Span]] = [
            [(cell, _CELL_STYLES[cell]) if cell in _CELL_STYLES else cell for cell in row]
            for row in section.rows
        ]
        if rows:
            yield from align_table(section.headings, rows)
        yield from (f"  {escape_invisible_characters(sentence)}" for sentence in section.sentences)
        yield from ([(f"  {escape_invisible_characters(warning)}", "yellow")] for warning in section.warnings)


def format_summary_lines(summary: ResultSummary) -> Iterator[Line]:
    """Yield the console lines of each eval in `summary` that has too many stimuli to list."""
    for results in _list_large_evals(summary):
        stimuli = format_count(results.stimulus_count, "stimulus", "stimuli")
        yield ""
        yield [(to_single_line(results.name, 200), "bold"), f"  {stimuli}"]
        rows: list[list[Span]] = [
            [*_format_figures(results, model), (model.verdict.upper(), VERDICT_STYLES[model.verdict])]
            for model in results.models
        ]
        yield from align_table(_list_figure_headings(results), rows, notes=True)
        yield from (f"  {to_single_line(note, _MAX_NOTE_CHARS)}" for note in _iterate_notes(results))
        if results.tags:
            yield from ("", *align_table(*_build_tag_table(results)))
        for model in results.models:
            if model.first_failures:
                yield from ("", f"  {to_single_line(_format_failure_count(model), _MAX_NOTE_CHARS)}:")
            for failure in model.first_failures:
                yield [
                    (f"    {to_single_line(failure.name, 200)}  ", "bold"),
                    (failure.verdict.upper(), VERDICT_STYLES[failure.verdict]),
                    f"  {to_single_line(failure.reason, _MAX_REASON_CHARS)}",
                ]


def format_section_markdown(sections: Iterable[SummarySection]) -> Iterator[str]:
    """Yield the markdown lines of `sections`."""
    for section in sections:
        yield f"### {escape_markdown(section.title)}\n"
        if section.rows:
            yield from format_table(section.headings, section.rows)
        for sentence in (*section.sentences, *section.warnings):
            yield f"{escape_markdown(sentence, _MAX_NOTE_CHARS)}\n"


def format_summary_markdown(summary: ResultSummary, *, includes_small_evals: bool = False) -> Iterator[str]:
    """Yield the markdown lines of each eval in `summary` that has too many stimuli to list.

    With `includes_small_evals`, every eval is included.

    Scripts for Microsoft Vally count check marks, or read the `Verdict` column of the `Stimulus` table.
    Most stimuli have no row here, so a check mark appears only if the whole run passed.
    """
    symbols = _FAILURE_SYMBOLS | ({"passed": "✅ "} if summary.verdict == "passed" else {})

    def format_verdict(verdict: Verdict) -> str:
        return symbols.get(verdict, "") + verdict.upper()

    evals = summary.evals if includes_small_evals else _list_large_evals(summary)
    # No row shows an error outside the evals, or the failure of a smaller eval.
    if evals and summary.verdict in _FAILURE_SYMBOLS:
        yield f"{symbols[summary.verdict]}The run did not pass.\n"
    for results in evals:
        yield f"### {escape_markdown(results.name)} ({escape_markdown(results.path)})\n"
        yield f"A summary of {format_count(results.stimulus_count, 'stimulus', 'stimuli')}.\n"
        yield from format_markup_table(
            _list_figure_headings(results),
            (
                [*map(escape_markdown, _format_figures(results, model)), format_verdict(model.verdict)]
                for model in results.models
            ),
        )
        yield from (f"{escape_markdown(note, _MAX_NOTE_CHARS)}\n" for note in _iterate_notes(results))
        if results.tags:
            yield from format_table(*_build_tag_table(results))
        for model in results.models:
            if model.first_failures:
                yield f"{escape_markdown(_format_failure_count(model))}:\n"
                yield from format_markup_table(
                    ["Stimulus", "Reason", "Verdict"],
                    (
                        [
                            escape_markdown(failure.name),
                            escape_markdown(failure.reason, _MAX_REASON_CHARS),
                            format_verdict(failure.verdict),
                        ]
                        for failure in model.first_failures
                    ),
                )
