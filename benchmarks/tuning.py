"""The hyperparameter search for every method that is tuned on the ground truth."""

import math
from collections.abc import Callable

type Settings = dict[str, float]


def search_settings(
    compute_score: Callable[[Settings], float], initial_settings: Settings, factors: Settings, max_trial_count: int
) -> Settings:
    """Maximise the score by coordinate ascent: each step multiplies or divides one setting by its factor."""
    scores: dict[tuple[float, ...], float] = {}

    def get_settings(exponents: dict[str, int]) -> Settings:
        scaled = {name: initial_settings[name] * factors[name] ** exponent for name, exponent in exponents.items()}
        return initial_settings | {name: float(f"{value:.3g}") for name, value in scaled.items()}

    def get_score(exponents: dict[str, int]) -> float:
        settings = get_settings(exponents)
        key = tuple(settings.values())
        if key not in scores and len(scores) < max_trial_count:
            scores[key] = compute_score(settings)
        return scores.get(key, -math.inf)

    best_exponents = dict.fromkeys(factors, 0)
    previous_exponents = None
    while max_trial_count > 1 and best_exponents != previous_exponents:
        previous_exponents = best_exponents
        for name in factors:
            for direction in 1, -1:
                while True:
                    candidate_exponents = best_exponents | {name: best_exponents[name] + direction}
                    if not get_score(best_exponents) < get_score(candidate_exponents):
                        break
                    best_exponents = candidate_exponents
    return get_settings(best_exponents)
