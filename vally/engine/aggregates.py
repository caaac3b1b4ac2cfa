"""Incremental aggregates of results, so that a report needs no trial in memory."""

import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import zip_longest
from time import monotonic
from typing import Literal, get_args

from msgspec import UNSET, Struct
from msgspec.structs import astuple

from vally.engine.gates import SequentialGate
from vally.engine.plan import Case, Plan
from vally.judges.truncation import get_truncation_notice
from vally.records.pass_counts import PassCounts
from vally.records.results import EvalSummary, GateSummary, TrialResult, Verdict, is_passing_score
from vally.records.trajectory import TokenUsage

MetricName = Literal["duration", "tokens", "turns", "tools"]
METRIC_NAMES: tuple[MetricName, ...] = get_args(MetricName)
_VERDICTS = get_args(Verdict)
#: The number of cases of one plan that keep their `CaseNotes`.
_MAX_NOTED_CASE_COUNT = 1000


class CaseCounts(Struct, frozen=True):
    """The counters of a case. Cases with equal counters share one instance, which must not be modified."""

    verdicts: Counter[Verdict]
    pass_counts: PassCounts
    rerun_count: int
    #: The number of trials that failed a required grader.
    required_failure_count: int
    #: The number of trials with a verdict on truncated evidence.
    truncated_count: int
    #: How often each grader did not pass, by index.
    grader_failure_counts: tuple[int, ...]


@lru_cache(maxsize=4096)
def _get_shared_counts(
    verdict_counts: tuple[int, ...] = (),
    pass_counts: tuple[int, ...] = (),
    rerun_count: int = 0,
    required_failure_count: int = 0,
    truncated_count: int = 0,
    grader_failure_counts: tuple[int, ...] = (),
) -> CaseCounts:
    return CaseCounts(
        +Counter(dict(zip(_VERDICTS, verdict_counts, strict=False))),
        PassCounts(*pass_counts),
        rerun_count,
        required_failure_count,
        truncated_count,
        grader_failure_counts,
    )


class CaseNotes(Struct, gc=False):
    """The text that explains the verdict of a case."""

    #: The result names of the graders that did not pass.
    failed_grader_names: tuple[str, ...] = ()
    #: The error or grader evidence of the first trial that did not pass.
    first_failure_reason: str | None = None
    #: The notice of the first verdict on truncated evidence.
    first_truncation_notice: str | None = None

    def add_result(self, verdict: Verdict, result: TrialResult, truncation_notice: str | None) -> None:
        """Add the failed graders of `result`, and its failure reason and notice if they are the first."""
        failed_details = [detail for detail in result.details if not detail.passed]
        names = [*self.failed_grader_names, *(detail.name for detail in failed_details)]
        self.failed_grader_names = tuple(dict.fromkeys(names))
        self.first_truncation_notice = self.first_truncation_notice or truncation_notice
        if verdict in ("failed", "error") and not self.first_failure_reason:
            self.first_failure_reason = result.failure_reason


class CaseAggregate(Struct, gc=False):
    """The aggregated results of the trials of one case. A data set has one per row, so it is small."""

    totals: CaseCounts = _get_shared_counts()
    #: The sum over the graded trials. A grader error contributes 0.
    score_sum: float = 0.0
    #: Set only under `--runs auto`.
    sequential_gate: SequentialGate | None = None
    #: None if no trial has a failure or a notice, or if `_MAX_NOTED_CASE_COUNT` other cases have notes.
    notes: CaseNotes | None = None
    #: For each successful trial, a float32 for each of `METRIC_NAMES`.
    #: It is `bytes` until the second trial, because that is smaller than a `bytearray`.
    packed_metrics: bytes | bytearray = b""

    @property
    def counts(self) -> Counter[Verdict]:
        """The number of trials with each verdict. Callers must not modify it."""
        return self.totals.verdicts

    @property
    def pass_counts(self) -> PassCounts:
        """The inputs of the pass rate. Callers must not modify it."""
        return self.totals.pass_counts

    def get_metric_values(self, name: MetricName) -> Sequence[float]:
        """Return the value of the metric `name` for each successful trial."""
        values = memoryview(self.packed_metrics).cast("f")
        return values[METRIC_NAMES.index(name) :: len(METRIC_NAMES)].tolist()

    @property
    def judged_count(self) -> int:
        """The number of trials that passed or failed.

        A pass rate has a different denominator: see `pass_counts`.
        """
        return self.counts["passed"] + self.counts["failed"]

    @property
    def mean_score(self) -> float:
        """The mean score of passed, failed and errored trials. An ungraded trial scores 0."""
        return self.compute_mean_score(self.judged_count + self.counts["error"])

    def compute_mean_score(self, trial_count: int) -> float:
        """Return the mean over `trial_count` trials and their earlier agent errors, which score 0."""
        return self.score_sum / (trial_count + self.pass_counts.earlier_agent_errors)

    def add_result(self, verdict: Verdict, result: TrialResult, *, is_truncated: bool) -> None:
        """Count one trial's `result` with its `verdict`. `is_truncated` refers to judge evidence."""
        totals, grade = self.totals, result.grade_result
        pass_counts = PassCounts(*astuple(totals.pass_counts))
        pass_counts.add_trial(verdict, result)
        failures = [not detail.passed for detail in result.details]
        self.totals = _get_shared_counts(
            tuple([totals.verdicts.get(name, 0) + (name == verdict) for name in _VERDICTS]),
            astuple(pass_counts),
            totals.rerun_count + result.rerun,
            totals.required_failure_count + bool(grade and grade.has_required_failure),
            totals.truncated_count + is_truncated,
            tuple(map(sum, zip_longest(totals.grader_failure_counts, failures, fillvalue=0))),
        )
        if grade and result.status == "success":
            self.score_sum += grade.score
        if self.sequential_gate:
            self.sequential_gate.add_verdict(verdict, result)
            if self.totals.required_failure_count:
                self.sequential_gate.stop()
        if result.status == "success" and result.trajectory and (metrics := result.trajectory.metrics):
            if self.packed_metrics and isinstance(self.packed_metrics, bytes):
                self.packed_metrics = bytearray(self.packed_metrics)
            self.packed_metrics += struct.pack(
                "4f",
                result.duration_ms / 1000,
                metrics.token_usage.total_tokens if metrics.token_usage else 0,
                metrics.turn_count or 0,
                metrics.tool_call_count or 0,
            )

    def compute_gate_verdict(self, case: Case) -> Verdict | None:
        """Return the gate verdict of `case`, or None if the eval's pass rule applies."""
        rate, threshold = case.stimulus.min_pass_rate, case.stimulus.threshold
        if self.totals.required_failure_count:
            return "failed"
        if (rate is None and threshold is None) or not (self.judged_count or self.pass_counts.agent_errors):
            return None
        if self.pass_counts.infrastructure_errors:
            return "error"
        if self.sequential_gate:
            return self.sequential_gate.verdict
        if rate is not None:
            return "passed" if is_passing_score(self.pass_counts.rate or 0, rate) else "failed"
        return "passed" if is_passing_score(self.mean_score, threshold or 0) else "failed"


def _find_truncation_notice(result: TrialResult) -> str | None:
    for detail in result.details:
        if detail.kind == "llm" and (notice := get_truncation_notice(detail)):
            return f"{detail.name}: {notice}"
    return None


class PlanAggregate:
    """The aggregated results of one plan, and the verdict of its eval."""

    def __init__(
        self,
        plan: Plan,
        *,
        is_grading: bool,
        compute_cost: Callable[[TokenUsage], float | None] = lambda usage: None,
    ) -> None:
        self.plan = plan
        self.cases = {
            case: CaseAggregate(sequential_gate=SequentialGate(case) if case.trials.confidence else None)
            for case in plan.cases
        }
        self._is_grading = is_grading
        self._compute_cost = compute_cost
        #: The inputs of the pass rate, summed over all cases.
        self.pass_counts = PassCounts()
        self._verdict_counts: Counter[Verdict] = Counter()
        self._noted_case_count = 0
        self._total_cost: float | None = 0.0
        self._has_usage = False
        #: Whether some file of the run could not be saved, which makes the verdict `error`.
        self.has_save_failure = False
        self._running_count = 0
        self._start_seconds = self._duration_seconds = 0.0

    def add_result(
        self, case: Case, verdict: Verdict, result: TrialResult, *, is_timed: bool = False
    ) -> None:
        """Add `result` and its `verdict` to the aggregate of `case`.

        The result's duration is added to the eval's duration unless `is_timed` is true.
        """
        aggregate, truncation_notice = self.cases[case], _find_truncation_notice(result)
        aggregate.add_result(verdict, result, is_truncated=bool(truncation_notice))
        self._verdict_counts[verdict] += 1
        self.pass_counts.add_trial(verdict, result)
        if verdict in ("failed", "error") or truncation_notice or any(aggregate.totals.grader_failure_counts):
            if not aggregate.notes and self._can_keep_notes(verdict):
                aggregate.notes = CaseNotes()
                self._noted_case_count += 1
            if aggregate.notes:
                aggregate.notes.add_result(verdict, result, truncation_notice)
        self._add_cost(result)
        if not is_timed:
            self._duration_seconds += result.duration_ms / 1000

    def _can_keep_notes(self, verdict: Verdict) -> bool:
        """Return whether another case may store notes. The first errors and failures always may."""
        is_among_first = verdict != "passed" and self._verdict_counts[verdict] <= _MAX_NOTED_CASE_COUNT // 10
        return is_among_first or self._noted_case_count < _MAX_NOTED_CASE_COUNT

    def _add_cost(self, result: TrialResult) -> None:
        usage = result.trajectory and result.trajectory.metrics and result.trajectory.metrics.token_usage
        if usage and usage.total_tokens and self._total_cost is not None:
            cost = self._compute_cost(usage)
            self._total_cost, self._has_usage = None if cost is None else self._total_cost + cost, True

    @property
    def agent_cost(self) -> float | None:
        """The agent's cost in US dollars over the recorded trials, or None if it is unknown."""
        return self._total_cost if self._has_usage else None

    @contextmanager
    def time_trial(self) -> Iterator[None]:
        """Add the duration of the block to the eval's duration, counting overlaps once."""
        if not self._running_count:
            self._start_seconds = monotonic()
        self._running_count += 1
        try:
            yield
        finally:
            now = monotonic()
            self._duration_seconds += now - self._start_seconds
            self._start_seconds = now
            self._running_count -= 1

    @property
    def verdict_counts(self) -> Counter[Verdict]:
        """The number of trials with each verdict."""
        return self._verdict_counts.copy()

    @property
    def unfinished_count(self) -> int:
        """The number of trials that a stopped run did not start or did not grade."""
        return sum(
            aggregate.sequential_gate.missing_trial_count
            if aggregate.sequential_gate
            else len(case.trials.trial_indices)
            - aggregate.counts.total()
            + (aggregate.counts["ungraded"] if self._is_graded(case) else 0)
            for case, aggregate in self.cases.items()
        )

    def _is_graded(self, case: Case) -> bool:
        return self._is_grading and bool(case.stimulus.graders) and not case.skip_reason

    @property
    def overall_score(self) -> float | None:
        """The mean score of the stimuli without their own gate, or None if no threshold applies.

        As in Microsoft Vally, a trial without a grade scores 0, and a grader error scores 0 within its trial.
        In addition, each earlier agent error scores 0. An error fails the eval regardless of this score.
        """
        if self._threshold is None:
            return None
        graded_cases = list(filter(self._is_graded, self.cases))
        means = [
            self.cases[case].compute_mean_score(trial_count)
            for case in graded_cases
            if not case.stimulus.has_gate and (trial_count := len(case.trials.trial_indices))
        ]
        return sum(means) / len(means) if means else None if graded_cases else 0.0

    @property
    def _threshold(self) -> float | None:
        return self.plan.threshold if self._is_grading and self.cases else None

    @property
    def is_below_threshold(self) -> bool:
        """Whether `overall_score` fails the eval's threshold."""
        score = self.overall_score
        return score is not None and not is_passing_score(score, self.plan.threshold or 0)

    @property
    def verdict(self) -> Verdict:
        """The verdict of the eval."""
        counts, score = self.verdict_counts, self.overall_score
        if self.plan.error or counts["error"] or self.unfinished_count or self.has_save_failure:
            return "error"
        judged_count = counts["passed"] + counts["failed"]
        if score is not None:
            has_failed = not judged_count or self.is_below_threshold
        else:
            has_failed = any(
                aggregate.counts["failed"]
                for case, aggregate in self.cases.items()
                if not case.stimulus.has_gate
            )
        gate_verdicts = {aggregate.compute_gate_verdict(case) for case, aggregate in self.cases.items()}
        if has_failed or "failed" in gate_verdicts:
            return "failed"
        return "inconclusive" if "inconclusive" in gate_verdicts else "passed" if judged_count else "ungraded"

    @property
    def gate_summaries(self) -> list[GateSummary]:
        """The summary of each stimulus that has a gate verdict."""
        return [
            GateSummary(
                stimulus=case.stimulus.name,
                verdict=verdict,
                passed_trials=aggregate.counts["passed"],
                judged_trials=aggregate.pass_counts.rated_count,
                required_failures=aggregate.totals.required_failure_count,
                threshold=case.stimulus.threshold,
                min_pass_rate=case.stimulus.min_pass_rate,
                confidence=case.trials.confidence,
            )
            for case, aggregate in self.cases.items()
            if (verdict := aggregate.compute_gate_verdict(case))
        ]

    def build_summary(self) -> EvalSummary:
        """Return the eval's entry in the run summary."""
        plan, score = self.plan, self.overall_score
        verdict, pass_counts = self.verdict, self.pass_counts
        skipped_count = sum(bool(case.skip_reason) for case in plan.cases)
        return EvalSummary(
            name=plan.name,
            eval_file_path=str(plan.path),
            variant=plan.variant,
            model=plan.model,
            passed=verdict in ("passed", "ungraded"),
            error=plan.error,
            scoring_applied=self._threshold is not None,
            overall_score=UNSET if score is None else score,
            threshold=self._threshold,
            stimuli_run=len(plan.cases) - skipped_count,
            stimuli_total=len(plan.cases) if plan.stimuli_total is None else plan.stimuli_total,
            stimuli_skipped=skipped_count,
            inconclusive=verdict == "inconclusive",
            gates=self.gate_summaries,
            agent_errors=pass_counts.agent_errors,
            infrastructure_errors=pass_counts.infrastructure_errors,
            earlier_attempts=pass_counts.earlier_attempts,
            earlier_agent_errors=pass_counts.earlier_agent_errors,
            duration_ms=round(self._duration_seconds * 1000),
        )
