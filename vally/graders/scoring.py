"""The aggregation of grader scores into a trial's score."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import mul


class WeightedScorer:
    """Computes the mean of grader scores, weighted by grader type if `weights` is set.

    The graders of one type share its weight equally. A type not in `weights` has weight 0.
    """

    def __init__(self, types: Sequence[str], weights: Mapping[str, float] | None) -> None:
        self._weights = [1.0] * len(types)
        if weights:
            counts = Counter(types)
            self._weights = [weights.get(type, 0.0) / counts[type] for type in types]
        self._total_weight = sum(self._weights)

    def compute_score(self, scores: Sequence[float]) -> float:
        """Return the weighted mean of `scores`, or 0 if no grader has a weight."""
        return (
            sum(map(mul, self._weights, scores, strict=False)) / self._total_weight
            if self._total_weight > 0
            else 0.0
        )
