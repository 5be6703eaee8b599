"""Fits the costs of a class of host to measured times.

A time is nearly linear in each cost, so the shares found by a few simulations of a row serve every fit.
"""

import math
from collections import Counter
from dataclasses import dataclass

Costs = dict[str, float]

# Where a fit starts: what the campaign's probes and public bandwidth tests give. None is a fitted row.
# Python is a multiple of one server's time, and the others are seconds for a GB.
PRIORS: dict[str, Costs] = {
    "desktop": {"python": 0.5, "staging": 1 / 22, "faults": 1 / 3, "copy": 1 / 24},
    "server": {"python": 0.8, "staging": 1 / 8, "faults": 1 / 2, "copy": 1 / 25},
    "older server": {"python": 1.0, "staging": 1 / 6, "faults": 1 / 2, "copy": 1 / 15},
}
PRIOR_SPREAD = math.log(2)
STUDY_SPREAD = math.log(1.25)  # a much larger miss has a cause that is not fitted, and counts for less
ROUNDS = 30


@dataclass(frozen=True)
class Sample:
    study: str
    measured_s: float
    predicted_s: float
    shares: Costs  # of `predicted_s`


def time_factor(shares: Costs, simulated: Costs, costs: Costs) -> float:
    """How a time that was simulated with some costs changes under others."""
    return 1 + sum(share * (costs[name] / simulated[name] - 1) for name, share in shares.items())


def fit(samples: list[Sample], simulated: Costs, prior: Costs) -> Costs:
    """Gauss-Newton on the logarithms, one cost at a time, with a Cauchy loss. Each study weighs the same."""
    sizes = Counter(sample.study for sample in samples)
    costs = dict(prior)
    for name in list(prior) * ROUNDS:
        gradient = math.log(costs[name] / prior[name]) / PRIOR_SPREAD**2
        curvature = 1 / PRIOR_SPREAD**2
        for sample in (each for each in samples if each.shares.get(name)):
            factor = time_factor(sample.shares, simulated, costs)
            error = math.log(sample.predicted_s * factor / sample.measured_s)
            slope = sample.shares[name] * costs[name] / simulated[name] / factor
            weight = 1 / sizes[sample.study] / (STUDY_SPREAD**2 + error**2)
            gradient += weight * slope * error
            curvature += weight * slope**2
        costs[name] *= math.exp(-gradient / curvature)
    return costs
