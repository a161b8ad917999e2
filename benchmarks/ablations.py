"""Each function removes one mechanism from a new model's defaults."""

import math
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from sb3_pg.optimization import observation_statistics
from sb3_pg.optimization.discount import Discount
from sb3_pg.optimization.discount_bias import Verdict
from sb3_pg.policies import initialization
from sb3_pg.policies.actions import get_gaussian_size


def remove_discount_test(model: Any) -> None:
    model._components.gamma.is_tested = False


def remove_horizon_limits(model: Any) -> None:
    """The horizon starts at 100, and only the test changes it."""
    model._components.gamma = Discount(short_horizon=100, long_horizon=100)


def remove_horizon_growth(model: Any) -> None:
    model._components.gamma.growth_rate = 0.0


def remove_max_norm(model: Any) -> None:
    model._components.max_norm = None


def remove_success_reduction(model: Any) -> None:
    model._components.ent_coef.success_reduction = 0.0


def remove_first_layer_scaling(model: Any) -> None:
    with patch.object(initialization, "MIN_OUTPUT_RMS", 0):
        model._setup_model()  # It seeds again, so the weights are the same draw.


def remove_action_size_scaling(model: Any) -> None:
    size = get_gaussian_size(model.action_space)
    model.policy_kwargs["log_std_init"] = initialization.SCALAR_LOG_STD
    model._setup_model()
    model._components.ent_coef.start *= size
    model._components.learning_rate.start *= math.sqrt(size)


def remove_sparse_gain(model: Any) -> None:
    """It lasts for the rest of the process, in which every run has the same ablation."""
    observation_statistics.MAX_SPARSE_VALUE = 1


def remove_survival_exception(model: Any) -> None:
    discount = model._components.gamma
    test_bias = discount.test_bias

    def test_bias_of_whole_rewards(*arguments: Any) -> Verdict:
        discount.survival_reward = 0.0
        return test_bias(*arguments)

    discount.test_bias = test_bias_of_whole_rewards


def remove_timeout_exploration(model: Any) -> None:
    exploration = model._components.ent_coef
    exploration._compute_penalty_weight = lambda update_count: exploration.rate


def use_bootstrap(model: Any) -> None:
    model.bootstrap_truncated = True


def remove_tail_value(model: Any) -> None:
    model.bootstrap_truncated = False


def remove_novelty(model: Any) -> None:
    model._components.novelty.is_supported = False


def remove_extra_entropy(model: Any) -> None:
    model._components.ent_coef.extra_coefficient = 0.0
    model._components.ent_coef.penalty_factor = 0.0


def remove_action_bound_penalty(model: Any) -> None:
    model._components.action_bound_penalty = None


def remove_outlier_guard(model: Any) -> None:
    model._components.reward_outliers.largest_rewards = (math.inf, math.inf)


def remove_step_scaling(model: Any) -> None:
    model._components.batch_size.get_size_ratio = lambda batch: 1


ABLATIONS: dict[str, Callable[[Any], None]] = {
    "no_discount_test": remove_discount_test,
    "no_horizon_limits": remove_horizon_limits,
    "no_horizon_growth": remove_horizon_growth,
    "no_max_norm": remove_max_norm,
    "no_success_reduction": remove_success_reduction,
    "no_first_layer_scaling": remove_first_layer_scaling,
    "no_action_size_scaling": remove_action_size_scaling,
    "no_sparse_gain": remove_sparse_gain,
    "no_survival_exception": remove_survival_exception,
    "no_timeout_exploration": remove_timeout_exploration,
    "bootstrap": use_bootstrap,
    "no_tail_value": remove_tail_value,
    "no_novelty": remove_novelty,
    "no_extra_entropy": remove_extra_entropy,
    "no_action_bound_penalty": remove_action_bound_penalty,
    "no_outlier_guard": remove_outlier_guard,
    "no_step_scaling": remove_step_scaling,
}
