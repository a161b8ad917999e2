"""Reading learning curves between their evaluations."""

import numpy as np
import pandas as pd


def interpolate_scores(curves: pd.DataFrame, column: str, positions: float | np.ndarray) -> np.ndarray:
    """One row for each seed: its score where ``column`` has these values.

    A finished run keeps its final score. Before a run's first evaluation, its score is unknown and NaN.
    """
    return np.array(
        [np.interp(positions, curve[column], curve["score"], left=np.nan) for _, curve in curves.groupby("seed")]
    )
