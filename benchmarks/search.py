"""Does a search beat a grid of the same cost, and does its random error give identical arms false verdicts?

It trains nothing: the objectives are planted, and each score has noise as if from a seed.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from lm.launch.search import Point, Trials, next_points
from lm.reporting.statistics.t_test import ALPHA, estimate
from lm.storage.records import ArmId
from lm.storage.sweep_record import Interval, Search

Objective = Callable[[Point], float]

# Each gives the bits per byte that are lost at a distance z from the optimum. Every key runs from 0 to 1.
SHAPES = {
    "a bowl": lambda z: z @ z,
    "a ridge": lambda z: 2 * (z[0] + z[1]) ** 2 + 0.2 * (z[0] - z[1]) ** 2 + 0.5 * z[2] ** 2,
    "one key matters": lambda z: 2 * z[0] ** 2 + 0.05 * z[1] ** 2,
    "divergence": lambda z: (math.exp(5 * z[0]) - 5 * z[0] - 1) / 10 + z[1:] @ z[1:] / 2 if z[0] < 0.25 else math.inf,
}
SPACE = dict.fromkeys("abc", Interval(0.0, 1.0))
START = 0.5, 0.1, 0.0
GRIDS = {12: (3, 2, 2), 18: (3, 3, 2)}
NOISES = (0.002, 0.01) * 5  # one for each optimum that is planted
VERDICTS = 200  # for each pair of searches
rng = np.random.default_rng(0)


def planted(shape: str) -> Objective:
    optimum = rng.uniform(0.15, 0.85, len(SPACE))
    return lambda point: float(SHAPES[shape](np.array(point) - optimum))


def search(loss: Objective, noise: float, count: int) -> Trials:
    trials: Trials = []
    while len(trials) < count:
        trials += [(point, loss(point) + rng.normal(0, noise)) for point in next_points(START, SPACE, trials)]
    return trials


def grid(loss: Objective, noise: float, count: int) -> Trials:
    points = itertools.product(*((np.arange(size) + 0.5) / size for size in GRIDS[count]))
    return [(point, loss(point) + rng.normal(0, noise)) for point in points]


def best(trials: Trials) -> Point:
    return min(trials, key=lambda trial: trial[1])[0]


def search_error(trials: Trials) -> float:
    return Search(ArmId(), 0, [[*point, score] for point, score in trials if score < math.inf], SPACE).error


def share_of_verdicts(difference: float, noise: float, seeds: int, error: float) -> float:
    differences = rng.normal(difference, noise * 2**0.5, (VERDICTS, seeds))
    return float(np.mean([(estimate(row, error).p or 0) < ALPHA for row in differences.tolist()]))


def main() -> None:
    verdicts = defaultdict(list)
    print("Mean bits per byte above the optimum")
    for shape in SHAPES:
        lost = defaultdict(list)
        for noise in NOISES:
            loss = planted(shape)
            longer = search(loss, noise, 18)
            for count in GRIDS:
                lost[f"search of {count}"].append(loss(best(longer[:count])))
                lost[f"grid of {count}"].append(loss(best(grid(loss, noise, count))))
            one, other = longer[:12], search(loss, noise, 12)
            difference = loss(best(one)) - loss(best(other))
            error = math.hypot(search_error(one), search_error(other))
            for seeds in 3, 10:
                verdicts[f"{seeds} seeds"].append(share_of_verdicts(difference, noise, seeds, error))
                verdicts[f"{seeds} seeds, without the search's error"].append(
                    share_of_verdicts(difference, noise, seeds, 0)
                )
        print(f"  {shape}:", ", ".join(f"{name} {np.mean(values):.3f}" for name, values in lost.items()), flush=True)
    print("False verdicts between identical arms of 12 trials")
    for name, shares in verdicts.items():
        print(f"  {name}: {np.mean(shares):.1%}")


if __name__ == "__main__":
    main()
