"""Metrics and the final answer, computed from events."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from vally.records.trajectory import Event, Metrics, ModelUsage, TokenUsage
from vally.support.clock import parse_timestamp


def compute_metrics(events: Sequence[Event]) -> Metrics:
    """Return the metrics of `events`."""
    events_by_type = group_events_by_type(events)
    calls = events_by_type["tool_call"]
    skills = [str(event.get("name")) for event in events_by_type["skill_activation"]]
    return Metrics(
        token_usage=_sum_token_usage(
            events_by_type["token_usage"], is_cost_known=not events_by_type["cost_unavailable"]
        ),
        tool_call_count=len(calls),
        tool_call_breakdown=count_names([str(call.get("toolName")) for call in calls]),
        simulated_tool_call_count=len([call for call in calls if call.get("simulated")]),
        skill_activation_count=len(skills),
        skill_activation_breakdown=count_names(skills),
        turn_count=len(events_by_type["turn_end"]),
        error_count=len(events_by_type["error"]),
        wall_time_ms=_compute_wall_time_ms(events),
    )


def group_events_by_type(events: Iterable[Event]) -> defaultdict[str, list[Event]]:
    """Map each event type to its `events`, in order."""
    events_by_type: defaultdict[str, list[Event]] = defaultdict(list)
    for event in events:
        events_by_type[event.type].append(event)
    return events_by_type


def count_names(names: Iterable[str]) -> dict[str, int]:
    """Count the occurrences in `names`. For a few names, creating a `Counter` takes longer than this."""
    counts: dict[str, int] = {}
    for name in names:
        counts[name] = counts.get(name, 0) + 1
    return counts


def find_last_answer(events: Sequence[Event]) -> str:
    """Return the last nonempty assistant message in `events`, or an empty string."""
    for event in reversed(events):
        if (
            event.type == "assistant_message"
            and (content := event.get("content"))
            and isinstance(content, str)
        ):
            return content
    return ""


def _to_token_count(value: object) -> int:
    return value if type(value) is int else int(value) if isinstance(value, (int, float)) else 0


def _sum_token_usage(usage_events: Sequence[Event], *, is_cost_known: bool) -> TokenUsage:
    total = TokenUsage()
    if not usage_events:
        return total
    costs: list[Any] = []
    for event in usage_events:
        data: dict[str, Any] = event.data if isinstance(event.data, dict) else {}
        if (usage := total.by_model.get(model := str(data.get("model") or "unknown"))) is None:
            usage = total.by_model[model] = ModelUsage()
        usage.input_tokens += _to_token_count(data.get("inputTokens", 0))
        usage.output_tokens += _to_token_count(data.get("outputTokens", 0))
        usage.call_count += 1
        total.cache_read_tokens += _to_token_count(data.get("cacheReadTokens", 0))
        total.cache_write_tokens += _to_token_count(data.get("cacheWriteTokens", 0))
        costs.append(data.get("cost"))
    for usage in total.by_model.values():
        total.input_tokens += usage.input_tokens
        total.output_tokens += usage.output_tokens
        total.call_count += usage.call_count
    total.total_tokens = total.input_tokens + total.output_tokens
    has_all_costs = all(
        isinstance(cost, dict) and isinstance(cost.get("amount"), int | float) for cost in costs
    )
    if is_cost_known and has_all_costs:
        total.cost = {**costs[0], "amount": sum(cost["amount"] for cost in costs)}
    return total


def _compute_wall_time_ms(events: Sequence[Event]) -> int:
    if not (timestamps := [event.timestamp for event in events if event.timestamp]):
        return 0
    start_time = next(filter(None, map(parse_timestamp, timestamps)), None)
    end_time = next(filter(None, map(parse_timestamp, reversed(timestamps))), None)
    return round((end_time - start_time).total_seconds() * 1000) if start_time and end_time else 0
