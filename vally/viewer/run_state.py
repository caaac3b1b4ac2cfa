"""Whether a run is running, interrupted or finished, and the summary that its command stored."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from transports.journal import is_file_locked
from vally.engine.storage.reading import find_results_file, find_unfinished_reason
from vally.engine.storage.run_directory import JOURNAL_FILE, RESULTS_FILE, SUMMARY_FILE
from vally.errors import UserError
from vally.records.results import RunSummary, Verdict
from vally.reports.conditions import EvalOutcome, summarize_record
from vally.reports.stored_summary import ResultSummary, read_summary
from vally.support.json_codec import decode_json, encode_json
from vally.viewer.queries import Store
from vally.viewer.read_cursor import ReadCursor

type RunState = Literal["running", "interrupted", "finished"]

#: The commands whose verdict is in the `run-summary` record. Other commands compute their verdicts
#: separately.
_EVAL_COMMANDS = frozenset({"eval", "regrade", "grade", "python", "skill triggers"})
#: The keys of a summary that only the run's own page needs.
_DETAIL_KEYS = ("evals", "sections")


def read_state_marker(directory: Path) -> int:
    """Return a value that changes when the run in `directory` stores its summary or its process ends."""
    with suppress(OSError):
        return (directory / SUMMARY_FILE).stat().st_mtime_ns
    return _has_writer(directory)


def update_run_state(store: Store, run: int, directory: Path, warn: Callable[[str], None]) -> None:
    """Store the current state and summary of `run`, whose records were read from `directory`."""
    overview, cursor = _read_run(store, run)
    if cursor.source != str(directory):
        # `directory` is a copy with no more records than the original.
        return
    # The lock is tested first, because a command stores its summary before it exits.
    is_running = _has_writer(directory) or find_results_file(directory).stat().st_size != cursor.size
    summary = None
    try:
        summary = read_summary(directory)
    except (UserError, OSError) as error:
        warn(str(error))
    if summary and summary.trial_count == overview["trials"]:
        state: RunState | None = "interrupted" if summary.interrupted else "finished"
    else:
        summary = _derive_summary(store, run, overview["command"], cursor.summary)
        state = _get_recorded_state(cursor) or (
            "running" if is_running else _find_final_state(directory, cursor, overview)
        )
    _write_state(store, run, state, summary)


def add_derived_state(store: Store, run: int) -> None:
    """Add the state and summary to `run` in a store of an earlier format, without reading its directory."""
    overview, cursor = _read_run(store, run)
    if "summary" not in overview:
        summary = _derive_summary(store, run, overview["command"], cursor.summary)
        _write_state(store, run, _get_recorded_state(cursor), summary)


def clear_running_states(store: Store, source: Path | None = None) -> None:
    """Reset the state of running runs to unknown. If `source` is given, reset only the run read from it."""
    with store:
        store.execute(
            """UPDATE runs SET revision = revision + 1,
                overview = CAST(json_set(CAST(overview AS TEXT), '$.state', NULL) AS BLOB)
            WHERE json_extract(CAST(overview AS TEXT), '$.state') = 'running'
                AND (?1 IS NULL OR json_extract(CAST(overview AS TEXT), '$.source') = ?1)""",
            [source and str(source)],
        )


def _has_writer(directory: Path) -> bool:
    # The variants of an experiment share its journal, and a graded stream has none.
    paths = (directory / JOURNAL_FILE, directory.parent / JOURNAL_FILE, directory / RESULTS_FILE)
    return any(map(is_file_locked, paths))


def _read_run(store: Store, run: int) -> tuple[dict[str, Any], ReadCursor]:
    overview, cursor = store.execute("SELECT overview, bookmark FROM runs WHERE key = ?", [run]).fetchone()
    return decode_json(overview), msgspec.json.decode(cursor, type=ReadCursor)


def _get_recorded_state(cursor: ReadCursor) -> RunState | None:
    if cursor.summary is None:
        return None
    return "interrupted" if cursor.summary.interrupted else "finished"


def _find_final_state(directory: Path, cursor: ReadCursor, overview: dict[str, Any]) -> RunState | None:
    """Return the state of a run with neither a summary nor a lock, or None if it may be running."""
    if cursor.experiment and not find_unfinished_reason(directory):
        return "finished"
    # Only a run with a manifest has a plan. Microsoft Vally writes none, and takes no lock.
    return None if overview["planned"] is None else "interrupted"


def _derive_summary(store: Store, run: int, command: str, record: RunSummary | None) -> ResultSummary:
    """Return the summary that `record` implies. Its verdict is `unknown` if `record` is inconclusive."""
    if record is None or command not in _EVAL_COMMANDS:
        return ResultSummary(verdict="unknown", interrupted=record.interrupted if record else None)
    entries = {
        (entry.name, entry.eval_file_path, entry.variant, entry.model): entry for entry in record.evals
    }
    gated_names = {key: {gate.stimulus for gate in entry.gates} for key, entry in entries.items()}
    verdict_counts: defaultdict[object, Counter[Verdict]] = defaultdict(Counter)
    failure_counts: Counter[object] = Counter()
    for name, path, variant, model, verdict, stimulus, count in store.execute(
        """SELECT eval_name, eval_path, variant, plan_model, verdict, iif(verdict = 'failed', stimulus, ''),
        count(*) FROM trials WHERE run = ? GROUP BY 1, 2, 3, 4, 5, 6""",
        [run],
    ):
        # The records of a graded stream keep their original eval names and models.
        key = next(iter(entries)) if len(entries) == 1 else (name, path, variant, model)
        verdict_counts[key][verdict] += count
        if verdict == "failed" and stimulus not in gated_names.get(key, ()):
            failure_counts[key] += count
    outcomes = [
        EvalOutcome(entry, verdict_counts[key], failure_counts[key]) for key, entry in entries.items()
    ]
    if verdict_counts.keys() - entries.keys():
        return ResultSummary(verdict="unknown", interrupted=record.interrupted)
    return summarize_record(record, outcomes)


def _write_state(store: Store, run: int, state: RunState | None, summary: ResultSummary) -> None:
    overview, cursor = _read_run(store, run)
    document = msgspec.to_builtins(summary)
    overview |= {
        "state": state,
        "summary": {key: value for key, value in document.items() if key not in _DETAIL_KEYS},
        "baseline": cursor.experiment.get("baseline"),
        "recordRunId": cursor.run_id,
    }
    is_changed = store.execute(
        """INSERT INTO digests VALUES (?1, 'summary', ?2)
        ON CONFLICT DO UPDATE SET json = ?2 WHERE json != ?2""",
        [run, encode_json(document)],
    ).rowcount
    store.execute(
        "UPDATE runs SET overview = ?2, revision = revision + 1 WHERE key = ?1 AND (?3 OR overview != ?2)",
        [run, encode_json(overview), is_changed],
    )
