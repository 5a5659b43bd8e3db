"""How accuracy grows with compute C."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def fit(compute: Sequence[float], accuracy: Sequence[float]) -> dict[str, Any] | None:
    """error = scale * C^-exponent, and accuracy = intercept + slope * log C, by least squares.

    A point without errors or without compute has no logarithm, and is left out. None if fewer than
    two amounts remain. The residuals are those of log error.
    """
    spent, right = np.asarray(compute, float), np.asarray(accuracy, float)
    usable = (spent > 0) & (right < 1)
    x, right = np.log(spent[usable]), right[usable]
    if len(set(x)) < 2:
        return None
    falling, offset = np.polyfit(x, np.log(1 - right), 1)
    slope, intercept = np.polyfit(x, right, 1)
    return {
        "exponent": -float(falling),
        "scale": float(np.exp(min(offset, 700))),
        "residuals": (np.log(1 - right) - offset - falling * x).tolist(),
        "intercept": float(intercept),
        "slope": float(slope),
        "range": [float(spent[usable].min()), float(spent[usable].max())],
        "left_out": int((~usable).sum()),
    }
