"""The REST API's runs and outcomes, in the response formats of Microsoft Vally."""

from collections.abc import Mapping
from sqlite3 import Row
from typing import Any

from vally.support.json_codec import decode_json, encode_json, to_text
from vally.viewer.queries import ApiError, Store, build_not_found_error, find_run_key, find_trial, get_run_key
from vally.viewer.trial_rows import read_graders
from vally.viewer.views import get_run_overview, list_run_overviews

Query = Mapping[str, str]

_DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE = 100, 1000
_FILTERS = {
    "runId": "run = :runKey",
    "model": "model = :model",
    "stimulus": "stimulus = :stimulus",
    "status": "status = :status",
    "verdict": "verdict = :verdict",
    "passed": "(verdict = 'passed') = (:passed = 'true')",
    "experimentName": "experiment_name = :experimentName",
    "variant": "variant = :variant",
    # The substring test avoids parsing the JSON of most trials.
    "grader": """instr(graders, :graderJson) AND EXISTS (SELECT 1 FROM json_each(CAST(graders AS TEXT))
        WHERE :grader IN (json_extract(value, '$[0]'), json_extract(value, '$[1]')))""",
}
_COLUMNS = {
    "runId": "run_id",
    "stimulusName": "stimulus",
    "model": "model",
    "trialIndex": "trial_index",
    "status": "status",
    "verdict": "verdict",
    "score": "score",
    "durationMs": "duration_ms",
    "turnCount": "turns",
    "toolCallCount": "tool_calls",
    "errorCount": "errors",
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "cacheReadTokens": "cache_read_tokens",
    "cacheWriteTokens": "cache_write_tokens",
    "llmCallCount": "llm_calls",
    "variant": "variant",
}
_EXPERIMENT_KEYS = ("baseline", "evalFile", "evalHash", "configHash", "shardKey")


def _parse_pagination(query: Query) -> tuple[int, int]:
    def parse_integer(name: str, default: int, minimum: int, kind: str) -> int:
        text = query.get(name) or str(default)
        if text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= minimum:
            return int(text)
        raise ApiError(400, "invalid_pagination", f"{name} must be a {kind} integer")

    return min(parse_integer("limit", _DEFAULT_PAGE_SIZE, 1, "positive"), _MAX_PAGE_SIZE), parse_integer(
        "cursor", 0, 0, "non-negative"
    )


def _build_page(items: list[Any], limit: int, offset: int, total: int) -> dict[str, Any]:
    next_cursor = {"nextCursor": str(offset + limit)} if offset + limit < total else {}
    return {
        "items": items,
        "page": {"limit": limit, "total": total, "hasMore": bool(next_cursor), **next_cursor},
    }


def _convert_run(run: dict[str, Any]) -> dict[str, Any]:
    summary = run["tally"]
    return {
        **{key: run[key] for key in ("id", "source", "models")},
        "stimulusCount": run["stimuli"],
        "outcomeCount": run["trials"],
        "passRate": summary["rate"] and summary["rate"][0],
        "passCounts": summary["passCounts"],
        "verdicts": summary["counts"],
    }


def list_runs(store: Store, query: Query) -> dict[str, Any]:
    """Return the page of runs selected by `limit` and `cursor` in `query`, newest first."""
    (limit, offset), runs = _parse_pagination(query), list_run_overviews(store)
    return _build_page(
        [_convert_run(decode_json(run)) for run in runs[offset : offset + limit]], limit, offset, len(runs)
    )


def get_run(store: Store, run_id: str) -> dict[str, Any]:
    """Return the run `run_id` with the names of its stimuli."""
    query = "SELECT DISTINCT stimulus FROM trials WHERE run = ? ORDER BY stimulus"
    stimuli = [row[0] for row in store.execute(query, [get_run_key(store, run_id)])]
    return _convert_run(decode_json(get_run_overview(store, run_id))) | {"stimuli": stimuli}


def _convert_outcome(trial: Row) -> dict[str, Any]:
    block = decode_json(trial["experiment"] or b"{}")
    optional = {key: block.get(key) for key in _EXPERIMENT_KEYS} | {
        "experimentName": block.get("name"),
        "experimentRunId": block.get("runId"),
        "endReason": trial["end_reason"],
        "errorSource": "agent"
        if trial["agent_errors"]
        else "infrastructure"
        if trial["infrastructure_errors"]
        else None,
        "earlierAttemptCount": trial["earlier_attempts"] or None,
    }
    return {
        "id": f"{trial['run_id']}:{trial['line']}",
        "stableId": f"{trial['run_id']}:{trial['trial_id']}",
        **{key: trial[column] for key, column in _COLUMNS.items()},
        "passed": trial["verdict"] == "passed",
        "graderSummary": [
            {
                "name": grader.name,
                "graderType": grader.type,
                "status": "error" if grader.verdict == "error" else "success",
                "passed": grader.verdict == "passed",
                "score": grader.score,
            }
            for grader in read_graders(trial["graders"])
        ],
        **{key: value for key, value in optional.items() if value is not None},
    }


def list_outcomes(store: Store, query: Query) -> dict[str, Any]:
    """Return one page of the outcomes that match the filters in `query`."""
    limit, offset = _parse_pagination(query)
    if query.get("passed") not in (None, "", "true", "false"):
        raise ApiError(400, "invalid_params", "passed must be 'true' or 'false'")
    where = " AND ".join(clause for name, clause in _FILTERS.items() if query.get(name)) or "TRUE"
    values = {**query, "graderJson": encode_json(query.get("grader")), "limit": limit, "offset": offset}
    values["runKey"] = find_run_key(store, query.get("runId", ""))
    (total,) = store.execute(f"SELECT count(*) FROM trials WHERE {where}", values).fetchone()
    trials = store.execute(
        f"""SELECT (SELECT id FROM runs WHERE key = run) AS run_id, * FROM trials WHERE {where}
        ORDER BY run, line LIMIT :limit OFFSET :offset""",
        values,
    )
    return _build_page(list(map(_convert_outcome, trials)), limit, offset, total)


def get_outcome(store: Store, outcome_id: str) -> dict[str, Any]:
    """Return the outcome `outcome_id` with its grader results."""
    trial = find_trial(store, outcome_id)
    record = decode_json(trial.record)
    return {
        **_convert_outcome(trial.row),
        "graderResults": (record.get("gradeResult") or {}).get("details") or [],
        **{key: record[key] for key in ("error", "skipReason", "earlierAttempts") if record.get(key)},
    }


def get_trajectory(store: Store, outcome_id: str) -> Any:
    """Return the trajectory of `outcome_id`. Raise `ApiError` if it has none."""
    if trajectory := decode_json(find_trial(store, outcome_id).record).get("trajectory"):
        return trajectory
    raise build_not_found_error("Trajectory")


def list_tool_calls(store: Store, outcome_id: str) -> dict[str, Any]:
    """Return the tool calls of `outcome_id` that have a result."""
    trajectory = decode_json(find_trial(store, outcome_id).record).get("trajectory") or {}
    argument_sizes, items = {}, []
    for event in trajectory.get("events", ()):
        data = event["data"] if isinstance(event.get("data"), dict) else {}
        call_id = to_text(data.get("toolCallId"))
        if event["type"] == "tool_call" and "arguments" in data:
            argument_sizes[call_id] = len(encode_json(data["arguments"]))
        elif event["type"] == "tool_result":
            result, failed = to_text(data.get("result")), data.get("success") is False
            items.append(
                {
                    "outcomeId": outcome_id,
                    "toolName": data.get("toolName"),
                    "toolCallId": call_id,
                    "success": not failed,
                    "argsSizeBytes": argument_sizes.get(call_id, 0),
                    "resultSizeBytes": len(result.encode()),
                    **({"error": result} if failed else {}),
                }
            )
    return {"items": items, "total": len(items)}
