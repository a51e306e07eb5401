"""A small set of combinations in which every two values of every two options meet."""

import random
from itertools import combinations, product


def pairs_in(combination):
    return set(combinations(combination.items(), 2))


def pairwise(options, allowed):
    candidates = [dict(zip(options, values, strict=True)) for values in product(*options.values())]
    candidates = [candidate for candidate in candidates if allowed(candidate)]
    random.Random(0).shuffle(candidates)
    chosen, covered, floor = [], set(), len(options) * (len(options) - 1) // 2
    # Each sweep takes whatever still adds at least `floor` pairs. The last one, at 1, leaves no pair out.
    while floor:
        for candidate in candidates:
            if len(pairs_in(candidate) - covered) >= floor:
                chosen.append(candidate)
                covered |= pairs_in(candidate)
        floor = floor * 2 // 3
    return chosen
