"""Fits the constants of a cost model to measured times. It needs scipy."""

import math


def fitted(costs, samples):
    """A named tuple like `costs`. Each sample is a function from such costs to an estimate, and the measured time."""
    from scipy.optimize import least_squares

    def errors(logarithms):
        trial = type(costs)(*map(math.exp, logarithms))
        return [math.log(estimate(trial) / time) for estimate, time in samples]

    start = [*map(math.log, costs)]
    bounds = [each - 3 for each in start], [each + 3 for each in start]
    best = least_squares(errors, start, bounds=bounds, loss="soft_l1", f_scale=0.03).x
    return type(costs)(*(float(f"{math.exp(each):.3g}") for each in best))
