"""The structure of ``PolicyGradientAlgorithm``, as subclasses and other threads see it."""

import inspect
import threading
from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import sb3_pg
from sb3_pg import A2C, REINFORCEBaseline
from tests.envs import ScriptedEnv
from tests.helpers import SMALL_NETWORK_KWARGS, get_weights
from tests.policy_cases import LinearExtractor

ADAPTIVE_SETTINGS = ["gamma", "ent_coef", "learning_rate"]


def test_algorithms_are_direct_subclasses(algorithm):
    assert algorithm.__bases__ == (sb3_pg.PolicyGradientAlgorithm,)
    assert sb3_pg.PolicyGradientAlgorithm.__bases__ == (OnPolicyAlgorithm,)


def test_public_classes_have_source():
    classes = [each for each in (getattr(sb3_pg, name) for name in sb3_pg.__all__) if inspect.isclass(each)]
    assert A2C in classes
    for each in classes:
        assert f"class {each.__name__}" in inspect.getsource(each)


def test_textbook_signature_lists_constructor_arguments(algorithm):
    constructor_names = inspect.signature(algorithm).parameters.keys() - {"_init_setup_model"}
    assert constructor_names <= inspect.signature(algorithm.textbook).parameters.keys()


@pytest.mark.parametrize("name", ADAPTIVE_SETTINGS)
def test_adaptive_setting_reads_as_float_and_assignment_fixes_it(algorithm, name):
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0, policy_kwargs=SMALL_NETWORK_KWARGS).learn(100)
    value = getattr(model, name)
    assert type(value) is float
    other = algorithm("MlpPolicy", "CartPole-v1", seed=0, policy_kwargs=SMALL_NETWORK_KWARGS, **{name: value})
    setattr(model, name, value)
    model.save("model")
    for each in (model, other, algorithm.load("model", "CartPole-v1")):
        assert getattr(each.learn(300, reset_num_timesteps=False), name) == value


def test_deep_copy_trains_like_original(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0).learn(100)
    duplicate = deepcopy(model)
    for each in (model, duplicate):
        each.learn(200, reset_num_timesteps=False)
    assert_array_equal(get_weights(duplicate), get_weights(model))
    for name in ADAPTIVE_SETTINGS:
        assert getattr(duplicate, name) == getattr(model, name)


def test_collect_rollouts_uses_its_env_and_step_count(algorithm):
    model = algorithm("MlpPolicy", ScriptedEnv(), n_steps=3)
    _, callback = model._setup_learn(100)
    other_env = make_vec_env(lambda: ScriptedEnv([([7, 7], "terminated")]))
    previous_weights = get_weights(model)

    assert model.collect_rollouts(other_env, callback, model.rollout_buffer, 8)
    assert model.rollout_buffer.rewards.ravel().tolist() == [7] * 8
    model.train()
    assert (get_weights(model) != previous_weights).any()


def test_train_without_batch_raises(algorithm):
    with pytest.raises(ValueError, match="collect_rollouts"):
        algorithm("MlpPolicy", ScriptedEnv()).train()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "compiled"),
        ({"backend": "torch"}, "torch"),
        ({"policy_kwargs": {"features_extractor_class": LinearExtractor}}, "mixed"),
    ],
)
def test_get_backend_name(arguments, expected):
    assert REINFORCEBaseline("MlpPolicy", ScriptedEnv(), **arguments).get_backend_name() == expected


def test_predict_from_another_thread_is_exact(algorithm):
    def predict_until_stopped():
        while not is_stopped.is_set():
            results.append(model.predict(obs, deterministic=True)[0])

    model = algorithm("MlpPolicy", "Pendulum-v1", 0.0, scale_observations=False, seed=0)
    obs = np.random.default_rng(0).normal(size=(1, 3)).astype(np.float32)
    expected = model.predict(obs, deterministic=True)[0]
    results = []
    is_stopped = threading.Event()
    thread = threading.Thread(target=predict_until_stopped)
    thread.start()
    try:
        model.learn(1000)
    finally:
        is_stopped.set()
        thread.join()
    assert results
    assert_array_equal(results, [expected] * len(results))
