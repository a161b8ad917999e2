"""Envs with no episode to start are paused. Where that is impossible, few steps are discarded."""

from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_pg import REINFORCE, REINFORCEBaseline
from sb3_pg.backends import create_backend
from tests.envs import BranchingEnv, MaskedEnv
from tests.helpers import TABULAR_KWARGS, HookCallback, set_uniform_policy
from tests.vec_envs import (
    CounterEnv,
    CustomVecWrapper,
    assert_whole_episodes,
    create_counter_factories,
    create_indexed_factories,
    create_subproc_env,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

CARTPOLE_FACTORIES = [partial(gym.make, "CartPole-v1")] * 6
PAUSABLE_ENVS = {
    "dummy": lambda: DummyVecEnv(CARTPOLE_FACTORIES),
    "subproc": lambda: create_subproc_env(CARTPOLE_FACTORIES[:3]),
    "wrapped": lambda: VecFrameStack(VecNormalize(VecMonitor(DummyVecEnv(CARTPOLE_FACTORIES))), 2),
    "gymnasium": lambda: SyncVectorEnv(CARTPOLE_FACTORIES),
    "envpool": lambda: pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=6),
}


def compute_discarded_fraction(model):
    return 1 - model.history.lengths.sum() / model.num_timesteps


def create_counter_env():
    return DummyVecEnv(create_counter_factories(3, (2, 9, 5)))


@pytest.mark.parametrize("create_env", PAUSABLE_ENVS.values(), ids=PAUSABLE_ENVS)
def test_pausable_envs_discard_no_step(create_env):
    with closing(create_env()) as env:
        model = REINFORCEBaseline("MlpPolicy", env, seed=0).learn(600)
    assert compute_discarded_fraction(model) == 0
    assert model.logger.name_to_value["rollout/discarded_fraction"] == 0
    assert_array_equal(model.history.returns, model.history.lengths)


@pytest.mark.parametrize("n_envs", [4, 32])
@pytest.mark.parametrize(
    "create_env",
    [lambda n_envs: CustomVecWrapper(make_vec_env("CartPole-v1", n_envs)), partial(gym.make_vec, "CartPole-v1")],
    ids=["custom wrapper", "native"],
)
def test_other_envs_report_their_discarded_steps(create_env, n_envs):
    model = REINFORCEBaseline("MlpPolicy", create_env(n_envs), seed=0).learn(2000)
    expected = 1 - model.history.lengths.sum() / model.num_timesteps
    assert 0 < compute_discarded_fraction(model) == pytest.approx(expected)


@pytest.mark.parametrize("wrap", [lambda env: env, CustomVecWrapper], ids=["pausable", "not pausable"])
def test_default_batches_are_not_biased_toward_short_episodes(wrap):
    model = set_uniform_policy(
        REINFORCE("MlpPolicy", wrap(make_vec_env(BranchingEnv, 64)), 0.0, policy_kwargs=TABULAR_KWARGS, seed=0)
    )
    lengths = model.learn(20_000).history.lengths
    assert np.mean(lengths == 10) == pytest.approx(0.5, abs=2 / len(lengths) ** 0.5)


def test_callback_sees_every_env_and_each_step_once():
    def record_step(callback):
        step = callback.locals
        assert {len(step[name]) for name in ("actions", "new_obs", "rewards", "dones", "infos", "values")} == {3}
        assert_array_equal(step["new_obs"][:, 0], [0, 1, 2])
        rewards.append(step["rewards"].tolist())
        done_counts.append(step["dones"].sum())

    rewards = []
    done_counts = []
    model = REINFORCE("MlpPolicy", create_counter_env(), n_episodes=3)
    assert_whole_episodes(model.learn(1, HookCallback(record_step)).rollout_buffer.batch)
    assert rewards == [[t * (t <= 2), t, t * (t <= 5)] for t in range(1, 10)]
    assert sum(done_counts) == 3
    assert model.num_timesteps == 16


def record_infos(env, n_episodes, total_episodes):
    infos = []
    model = REINFORCE("MlpPolicy", env, n_episodes=n_episodes)
    model.learn(
        total_episodes=total_episodes, callback=HookCallback(lambda callback: infos.append(callback.locals["infos"]))
    )
    return infos


@pytest.mark.parametrize("create_container", [DummyVecEnv, create_subproc_env, SyncVectorEnv])
def test_paused_env_repeats_last_info_without_episode_end_keys(create_container):
    with closing(create_container(create_indexed_factories((0, 2)))) as container:
        env = container if create_container is SyncVectorEnv else VecMonitor(container)
        first_env_infos = [step_infos[0] for step_infos in record_infos(env, n_episodes=2, total_episodes=2)]
    assert {"episode", "terminal_observation"} <= first_env_infos[1].keys()
    assert first_env_infos[2:] == [{"t": 2, "TimeLimit.truncated": False}] * 2


def test_env_paused_from_start_of_batch_has_info_keys():
    infos = record_infos(DummyVecEnv(create_indexed_factories((0, 1))), n_episodes=1, total_episodes=2)
    # The second env has not stepped in the first batch, so it shows the first env's info.
    assert [step_infos[1]["t"] for step_infos in infos] == [1, 1, 1, 2, 3]
    assert [step_infos[0]["t"] for step_infos in infos] == [1, 2, 2, 2, 2]


def test_sb3_callbacks_keep_their_frequency_in_env_steps():
    evaluation = EvalCallback(make_vec_env(CounterEnv), eval_freq=20, n_eval_episodes=1, log_path=".", verbose=0)
    REINFORCE("MlpPolicy", create_counter_env(), n_episodes=2).learn(200, [evaluation, CheckpointCallback(30, ".")])
    assert (np.load("evaluations.npz")["timesteps"] // 3).tolist() == [20, 40, 60]
    assert {90, 91, 92} & {int(path.stem.split("_")[2]) for path in Path().glob("rl_model_*")}
    model = REINFORCE("MlpPolicy", create_counter_env(), n_episodes=2).learn(10**6, StopTrainingOnMaxEpisodes(3))
    assert len(model.history) == 9


def test_action_masks_belong_to_active_envs():
    # The env raises on a masked action.
    env = DummyVecEnv([partial(gym.wrappers.TimeLimit, MaskedEnv(), length) for length in (1, 4, 2)])
    assert compute_discarded_fraction(REINFORCE("MaskableMlpPolicy", env, n_episodes=4).learn(60)) == 0


def test_lstm_states_belong_to_active_envs():
    def record_log_probs(callback):
        for env_index in callback.locals["active_envs"]:
            log_probs[env_index].append(callback.locals["log_probs"][env_index].item())

    log_probs = [[], [], []]
    model = REINFORCE("MlpLstmPolicy", create_counter_env(), 0.0, n_episodes=3, scale_observations=False, seed=0)
    model.policy.action_net.weight.data *= 300
    batch = model.learn(1, HookCallback(record_log_probs)).rollout_buffer.batch
    assert_allclose(create_backend(model.policy, "auto").compute_log_probs(batch), np.concatenate(log_probs), atol=1e-5)
