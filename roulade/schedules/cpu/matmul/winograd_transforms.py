"""The matrices of Winograd's minimal filtering, for a 3x3 window."""

from functools import cache
from typing import NamedTuple

import numpy as np

# For a side of 4 these round about twice as much as a plain sum. The usual ones, 1 and 2, round
# seven times as much.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


class Transforms(NamedTuple):
    patch: np.ndarray
    weight: np.ndarray
    result: np.ndarray


@cache
def transforms(side: int) -> Transforms:
    """Toom and Cook's: evaluate polynomials at the points and at infinity, and interpolate."""
    points = np.array(POINTS[side], float)

    def evaluation(degree: int) -> np.ndarray:
        return np.vstack([np.vander(points, degree + 1, increasing=True), np.eye(degree + 1)[-1]])

    # Lagrange's denominators move to the weights, which leaves the patch's matrix short numbers.
    scale = np.array([*(np.prod(x - points[points != x]) for x in points), 1])[:, None]
    patch = np.round(np.linalg.inv(evaluation(side + 1)).T * scale, 12)
    return Transforms(patch, evaluation(2) / scale, evaluation(side - 1).T)
