"""Pass rate statistics. Throughout, `c` of a stimulus's `n` trials passed."""

import math
from collections import Counter
from collections.abc import Iterable

from vally.stats.intervals import Interval, Z, wilson_interval


def pass_at_k(n: int, c: int, k: int) -> float:
    """Return the probability that at least one of `k` trials passes. `k` is capped at `n`."""
    k = min(k, n)
    return 1 - math.comb(n - c, k) / math.comb(n, k) if n else math.nan


def pass_to_the_k(n: int, c: int, k: int) -> float:
    """Return the probability that all of `k` trials pass."""
    return (c / n) ** k if n else math.nan


def estimate_pass_to_the_k(n: int, c: int, k: int) -> float:
    """Return the unbiased estimate of the probability that all of `k` trials pass, for `k` at most `n`.

    `pass_to_the_k` is Microsoft Vally's formula, which overestimates this probability.
    """
    return math.comb(c, k) / math.comb(n, k)


def compute_flakiness(n: int, c: int) -> float:
    """Return the fraction of `n` trials with the minority outcome, given `c` passes."""
    return min(c, n - c) / n if n else 0.0


def compute_pass_rate(clusters: Iterable[tuple[int, int]]) -> Interval:
    """Return the fraction of trials that passed, given `(passed, trials)` for each stimulus.

    The interval generalizes to similar stimuli or, with only one stimulus, to more trials of it.
    """
    frequencies = Counter((c, n) for c, n in clusters if n)
    if not frequencies:
        return Interval(math.nan, 0.0, 1.0)
    passed = sum(c * count for (c, _), count in frequencies.items())
    trials = sum(n * count for (_, n), count in frequencies.items())
    effective_size = (
        trials if frequencies.total() == 1 else _compute_effective_sample_size(frequencies, passed, trials)
    )
    return wilson_interval(passed / trials, effective_size)


def _compute_effective_sample_size(frequencies: Counter[tuple[int, int]], passed: int, trials: int) -> float:
    """Return the effective sample size of the clusters in `frequencies`, which is at most `trials`."""
    effective_stimuli = trials**2 / sum(n**2 * count for (_, n), count in frequencies.items())
    # A few stimuli can agree by chance. Pseudo-stimuli, half always passing and half always failing, keep
    # the variance from being underestimated, and one failure from narrowing the interval of a clean run.
    pseudo_count = Z**2 * trials / effective_stimuli
    rate = (passed + pseudo_count / 2) / (trials + pseudo_count)
    variation = (trials + pseudo_count) * rate * (1 - rate)
    within_stimuli = sum(c * (n - c) / n * count for (c, n), count in frequencies.items())
    return min(trials, effective_stimuli / (1 - within_stimuli / variation))
