"""EnvStepper against SB3's own step, with and without paused envs."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecExtractDictObs,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_pg.vec_env import GymVecEnv
from sb3_pg.vec_env.conversion import get_wrapper_chain
from sb3_pg.vec_env.finite import NonFiniteError
from sb3_pg.vec_env.stepper import EnvStepper, snapshot_statistics
from tests.vec_envs import CustomVecWrapper, IndexedEnv, create_indexed_factories, create_subproc_env

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:The environment is already wrapped")


class ConstantStatistics(RunningMeanStd):
    def update(self, arr):
        self.mean[:] = 1


def create_gym_vec_env(factories, autoreset_mode=AutoresetMode.NEXT_STEP):
    return GymVecEnv(SyncVectorEnv(factories, autoreset_mode=autoreset_mode))


def get_normalizers(env):
    return [layer for layer in get_wrapper_chain(env) if isinstance(layer, VecNormalize)]


def assert_arrays_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_allclose(actual[key], expected[key], atol=1e-4)
    else:
        assert_allclose(actual, expected, atol=1e-4)


def assert_steps_close(actual, expected):
    for array, expected_array in zip(actual[:3], expected[:3], strict=True):
        assert_arrays_close(array, expected_array)
    for info, expected_info in zip(actual[3], expected[3], strict=True):
        assert info.get("t") == expected_info.get("t")
        assert info["TimeLimit.truncated"] == expected_info["TimeLimit.truncated"]
        assert_arrays_close(info.get("terminal_observation", 0), expected_info.get("terminal_observation", 0))
        if "episode" in expected_info:
            assert info["episode"]["r"] == pytest.approx(expected_info["episode"]["r"], abs=1e-4)
            assert info["episode"]["l"] == expected_info["episode"]["l"]


FAST_PATH_WRAPPERS = {
    "none": lambda env: env,
    "normalize": VecNormalize,
    "frozen": lambda env: VecNormalize(env, training=False, clip_obs=0.5, clip_reward=0.5),
    "rewards": lambda env: VecNormalize(env, norm_obs=False),
    "stack": lambda env: VecFrameStack(VecNormalize(VecMonitor(env)), 3),
}


def record_calls(monkeypatch, cls, method_name, calls):
    """Patches a method so that it still counts as library code."""
    namespace = {"__name__": cls.__module__, "method": getattr(cls, method_name), "calls": calls}
    monkeypatch.setattr(cls, method_name, eval("lambda self: calls.append(self) or method(self)", namespace))


@pytest.mark.parametrize("wrap", FAST_PATH_WRAPPERS.values(), ids=FAST_PATH_WRAPPERS)
def test_fast_path_is_taken_and_matches_sb3(wrap, monkeypatch):
    def create_env():
        return wrap(make_vec_env("CartPole-v1", 3, seed=0, env_kwargs={"max_episode_steps": 15}))

    sb3_calls = []
    record_calls(monkeypatch, DummyVecEnv, "step_wait", sb3_calls)
    record_calls(monkeypatch, VecNormalize, "step_wait", sb3_calls)
    env = create_env()
    reference = create_env()
    stepper = EnvStepper(env)
    assert_array_equal(stepper.reset(), reference.reset())

    results = []
    expected_results = []
    for actions in np.random.default_rng(0).integers(2, size=(60, 3)):
        results.append(stepper.step(actions))
        assert not sb3_calls
        expected_results.append(reference.step(actions))
        assert len(sb3_calls) == 1 + len(get_normalizers(reference))
        sb3_calls.clear()

    # Compared afterwards, so that a result that shares memory with a later one fails.
    truncation_flags = set()
    for result, expected in zip(results, expected_results, strict=True):
        assert_steps_close(result, expected)
        assert [array.dtype for array in result[:3]] == [array.dtype for array in expected[:3]]
        assert [info.keys() for info in result[3]] == [info.keys() for info in expected[3]]
        truncation_flags.update(info["TimeLimit.truncated"] for info in result[3] if "episode" in info)
    assert truncation_flags == {False, True}
    for normalizer, expected in zip(get_normalizers(env), get_normalizers(reference), strict=True):
        assert_allclose(normalizer.returns, expected.returns)
        assert_array_equal(normalizer.get_original_obs(), expected.get_original_obs())
        assert_array_equal(normalizer.get_original_reward(), expected.get_original_reward())
        for name in ("ret_rms", "obs_rms") if expected.norm_obs else ("ret_rms",):
            for moment, expected_value in vars(getattr(expected, name)).items():
                assert_allclose(getattr(getattr(normalizer, name), moment), expected_value, rtol=1e-5, atol=1e-7)
    assert "step_wait" not in vars(env) | vars(env.unwrapped)


CONTAINERS = {
    "dummy": DummyVecEnv,
    "subproc": create_subproc_env,
    **{mode.name: partial(create_gym_vec_env, autoreset_mode=mode) for mode in AutoresetMode},
}
#: Whether the env has a Dict space, and the wrappers.
WRAPPER_STACKS = {
    "none": (False, lambda env: env),
    "normalize": (False, lambda env: VecNormalize(VecMonitor(env))),
    "array clip": (False, lambda env: VecMonitor(VecNormalize(VecFrameStack(env, 2), clip_obs=np.full(4, 0.5)))),
    "dict": (True, lambda env: VecFrameStack(VecTransposeImage(VecNormalize(env, norm_obs_keys=["x"])), 2)),
    "extract": (True, lambda env: VecFrameStack(VecNormalize(VecCheckNan(VecExtractDictObs(env, "x"))), 3)),
}


def reset_without_updating_statistics(env):
    for normalizer in get_normalizers(env):
        normalizer.training = False
    env.reset()
    for normalizer in get_normalizers(env):
        normalizer.training = True


@pytest.mark.parametrize("create_container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize(("uses_dict", "wrap"), WRAPPER_STACKS.values(), ids=WRAPPER_STACKS)
def test_pausing_an_env_equals_omitting_it(create_container, uses_dict, wrap):
    reference = wrap(DummyVecEnv(create_indexed_factories((0, 2), uses_dict=uses_dict)))
    with closing(wrap(create_container(create_indexed_factories(uses_dict=uses_dict)))) as env:
        reset_without_updating_statistics(env)
        reset_without_updating_statistics(reference)
        stepper = EnvStepper(env)
        stepper.set_external_step_detection(True)
        assert stepper.can_pause
        for actions in np.random.default_rng(0).integers(2, size=(9, 2)):
            assert_steps_close(stepper.step(actions, np.array([0, 2])), reference.step(actions))
        assert not stepper.was_stepped_externally()

        resumed_infos = [stepper.step(np.ones(3, int))[3][1] for _ in range(3)]
    assert [info["t"] for info in resumed_infos] == [1, 2, 3]
    assert resumed_infos[-1].get("episode", {"l": 3})["l"] == 3


def test_paused_env_keeps_its_frames_and_original_observation():
    env = VecFrameStack(VecNormalize(DummyVecEnv(create_indexed_factories()), norm_obs=False), 2)
    stepper = EnvStepper(env)
    stepper.reset()
    stepper.step(np.array([1]), np.array([2]))
    assert env.get_original_obs().tolist() == [[0, 0], [1, 0], [2, 1]]
    assert env.get_original_reward().tolist() == [0, 0, 3]
    assert stepper.step(np.ones(3, int))[0].tolist() == [[0, 0, 0, 1], [1, 0, 1, 1], [2, 1, 2, 2]]


def create_envpool_env(n_envs):
    return GymVecEnv(pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=n_envs, seed=0))


def test_envpool_pauses_envs():
    stepper = EnvStepper(create_envpool_env(4))
    reference = create_envpool_env(4)
    env_indices = np.array([1, 3])
    assert_array_equal(stepper.reset(), reference.reset())
    episode_count = 0
    for _ in range(25):
        obs, _, dones, infos = stepper.step(np.ones(2, int), env_indices)
        expected_obs, _, _, expected_infos = reference.step(np.ones(4, int))
        assert_array_equal(obs, expected_obs[env_indices])
        for row in dones.nonzero()[0]:
            assert infos[row]["episode"]["l"] == expected_infos[env_indices[row]]["episode"]["l"]
            episode_count += 1
    assert episode_count
    assert stepper.step(np.ones(4, int))[3][0]["elapsed_step"] == 1


def invert_actions(container):
    container.step_async = lambda actions: setattr(container, "actions", 1 - actions)


MODIFICATIONS = {
    "statistics": lambda env: setattr(env, "obs_rms", ConstantStatistics(shape=(2,))),
    "update": lambda env: setattr(env.ret_rms, "update", lambda returns: None),
    "clip": lambda env: setattr(env, "clip_obs", np.array([0.1, 0.7])),
    "method": lambda env: setattr(env, "normalize_reward", np.negative),
    "container": lambda env: invert_actions(env.venv),
    "layer": lambda env: setattr(env, "venv", VecMonitor(env.venv)),
}


@pytest.mark.parametrize("modify", MODIFICATIONS.values(), ids=MODIFICATIONS)
def test_refresh_applies_modification_between_steps(modify):
    env = VecNormalize(DummyVecEnv(create_indexed_factories()))
    reference = VecNormalize(DummyVecEnv(create_indexed_factories()))
    stepper = EnvStepper(env)
    actions = np.ones(3, int)
    assert_arrays_close(stepper.reset(), reference.reset())
    for step_index in range(8):
        if step_index == 3:
            modify(env)
            modify(reference)
            stepper.refresh()
        assert_steps_close(stepper.step(actions), reference.step(actions))


def test_custom_layers_disable_pausing():
    assert not EnvStepper(GymVecEnv(VectorWrapper(SyncVectorEnv(create_indexed_factories())))).can_pause
    stepper = EnvStepper(VecMonitor(CustomVecWrapper(DummyVecEnv(create_indexed_factories()))))
    with pytest.raises(ValueError, match="cannot pause"):
        stepper.step(np.ones(1, int), np.array([1]))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("path", ["fast", "subset", "plain", "plain frozen"])
def test_non_finite_error_names_the_env(value, path):
    factories = [*create_indexed_factories((0, 1)), partial(IndexedEnv, 2, first_step_value=value)]
    env = VecNormalize(create_gym_vec_env(factories), training=path != "plain frozen")
    stepper = EnvStepper(CustomVecWrapper(env) if path.startswith("plain") else env)
    stepper.reset()
    arguments = (np.ones(1, int), np.array([2])) if path == "subset" else (np.ones(3, int),)
    with pytest.raises(NonFiniteError) as error:
        stepper.step(*arguments)
    assert error.value.env_index == 2
    assert error.value.description == f"an observation that holds {value}"
    assert np.isfinite(env.obs_rms.mean).all()


def test_snapshot_restores_statistics():
    inner = VecNormalize(DummyVecEnv(create_indexed_factories(uses_dict=True)), norm_obs_keys=["x"])
    env = VecNormalize(VecExtractDictObs(inner, "x"))
    env.obs_rms = ConstantStatistics(shape=(2,))
    stepper = EnvStepper(env)
    restore_statistics = snapshot_statistics([env, inner])
    stepper.reset()
    stepper.step(np.ones(3, int))
    restore_statistics()
    for statistics in (inner.obs_rms["x"], inner.ret_rms, env.obs_rms, env.ret_rms):
        assert not np.any(statistics.mean)
        assert statistics.count == 1e-4


@pytest.mark.parametrize("container_name", ["dummy", "subproc", "NEXT_STEP"])
def test_equal_seeds_give_equal_first_observations(container_name):
    first_observations = {seed: gym.make("CartPole-v1").reset(seed=seed)[0] for seed in (4, 5, 6)}
    with closing(VecFrameStack(CONTAINERS[container_name]([partial(gym.make, "CartPole-v1")] * 3), 2)) as env:
        stepper = EnvStepper(env)
        assert_array_equal(stepper.reset(np.array([6, 6, 4]))[:, 4:], [first_observations[seed] for seed in (6, 6, 4)])
        env.seed(4)
        assert_array_equal(stepper.reset()[:, 4:], list(first_observations.values()))


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: GymVecEnv(gym.make_vec("CartPole-v1", 2)),
        lambda: create_envpool_env(2),
        lambda: make_vec_env(IndexedEnv, 2, wrapper_class=EpisodicLifeEnv),
        lambda: DummyVecEnv([lambda: Monitor(IndexedEnv(), allow_early_resets=False)] * 2),
    ],
    ids=["native", "envpool", "episodic life", "strict monitor"],
)
def test_reset_rejects_unsupported_seeds(create_env):
    with pytest.raises(ValueError, match="cannot be seeded per episode"):
        EnvStepper(create_env()).reset([1, 1])


@pytest.mark.parametrize("container_name", ["dummy", "subproc", "NEXT_STEP"])
def test_external_steps_and_resets_are_detected(container_name):
    with closing(CONTAINERS[container_name](create_indexed_factories((1, 2)))) as env:
        stepper = EnvStepper(env)
        stepper.set_external_step_detection(True)
        other_wrapper = VecMonitor(env)
        for call_externally in [other_wrapper.reset, partial(other_wrapper.step, np.ones(2, int))] * 3:
            stepper.reset()
            for _ in range(4):
                env.set_attr("level", 3)
                env.seed(0)
                env.get_attr("t")
                assert not stepper.was_stepped_externally()
                stepper.step(np.ones(2, int))
            call_externally()
            assert stepper.was_stepped_externally()


class DelegatingEnv(IndexedEnv):
    """Its ``step`` method does not mention the step counter."""

    def step(self, action):
        return super().step(action)


SHARED_ENVS = {
    "counter attribute": partial(IndexedEnv, 5),
    "inherited counter": partial(DelegatingEnv, 5),
    "time limit": partial(gym.make, "CartPole-v1"),
    "monitor": lambda: Monitor(gym.make("CartPole-v1").unwrapped),
    "vector env": lambda: SyncVectorEnv(create_indexed_factories([5])),
}


@pytest.mark.parametrize("create_env", SHARED_ENVS.values(), ids=SHARED_ENVS)
def test_second_container_around_the_same_env_is_detected(create_env):
    def create_container():
        return GymVecEnv(env) if isinstance(env, SyncVectorEnv) else DummyVecEnv([lambda: Monitor(env)])

    env = create_env()
    stepper = EnvStepper(create_container())
    stepper.set_external_step_detection(True)
    stepper.reset()
    for _ in range(2):
        stepper.step(np.ones(1, int))
        assert not stepper.was_stepped_externally()
    other_container = create_container()
    other_container.reset()
    other_container.step(np.ones(1, int))
    assert stepper.was_stepped_externally()
