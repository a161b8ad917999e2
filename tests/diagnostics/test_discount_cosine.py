import math

import numpy as np
import pytest

from sb3_pg import REINFORCEBaseline
from sb3_pg.diagnostics import gradient_variance
from sb3_pg.diagnostics.moments import GradientCosines
from tests.envs import DelayedChoiceEnv
from tests.helpers import TABULAR_KWARGS, set_uniform_policy


def test_cosines_are_corrected_for_noise():
    means = np.zeros((4, 200))
    means[:, :2] = [[1, 1], [-2, 0], [0, 0], [1, 0]]
    cosines = GradientCosines()
    for noise in np.random.default_rng(0).standard_normal((1000, 200)):
        cosines.add(means + noise)
    assert cosines.compute_cosines() == pytest.approx([math.sqrt(0.5), -1, math.nan], abs=0.05, nan_ok=True)


@pytest.mark.parametrize(("gamma", "expected"), [(0.99, 1), (0.5, -1)])
def test_report_shows_a_discount_that_reverses_the_gradient(gamma, expected):
    model = set_uniform_policy(
        REINFORCEBaseline("MlpPolicy", DelayedChoiceEnv(), gamma=gamma, policy_kwargs=TABULAR_KWARGS, seed=0)
    )
    report = gradient_variance(model, n_episodes=100)
    assert report["linear"].undiscounted_cosine == pytest.approx(expected, abs=0.05)
    assert "Cosine to undiscounted" in str(report)
