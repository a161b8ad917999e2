"""Atari envs of ALE and EnvPool end an episode at each lost life, and log whole games."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers.vector import ClipReward

from sb3_pg.vec_env import GymVecEnv
from sb3_pg.vec_env.stepper import EnvStepper

FRAME_SIZE = {"img_height": 8, "img_width": 8}
PER_LIFE = {"life_loss_info": True, "reward_clipping": False}
FIRE = 1


def create_registered_ale(n_envs, game="SpaceInvaders", **settings):
    gym.register_envs(pytest.importorskip("ale_py"))
    return gym.make_vec(f"ALE/{game}-v5", n_envs, **FRAME_SIZE, **settings)


def create_wrapped_breakout(n_envs, **settings):
    return VectorWrapper(create_registered_ale(n_envs, "Breakout", **settings))


def create_unregistered_breakout(n_envs, **settings):
    return pytest.importorskip("ale_py.vector_env").AtariVectorEnv("breakout", n_envs, **FRAME_SIZE, **settings)


def create_envpool_invaders():
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium("SpaceInvaders-v5", num_envs=2, episodic_life=True, reward_clip=True, seed=0)


def run_game(env):
    """The first env's rewards until it logs a game, and the last info of each of its episodes."""
    rewards = []
    last_infos = []
    while len(last_infos) < 6 and not (last_infos and "episode" in last_infos[-1]):
        _, step_rewards, dones, infos = env.step(np.full(env.num_envs, FIRE))
        rewards.append(step_rewards[0])
        if dones[0]:
            last_infos.append(infos[0])
    return rewards, last_infos


@pytest.mark.parametrize(
    ("create_env", "min_points_per_hit"),
    [
        (create_envpool_invaders, 5),
        (partial(create_registered_ale, 1, episodic_life=True), 5),
        (lambda: ClipReward(create_registered_ale(2, **PER_LIFE), -1, 1), 1),
    ],
    ids=["envpool", "ale", "ale under ClipReward"],
)
def test_game_spans_all_lives_and_logs_unclipped_score(create_env, min_points_per_hit):
    env = GymVecEnv(create_env())
    env.seed(2**32 - 1)
    env.reset()
    rewards, last_infos = run_game(env)
    record = last_infos[-1]["episode"]
    assert [info["lives"] for info in last_infos] == [2, 1, 0]
    assert max(rewards) == 1
    assert len(rewards) - 2 <= record["l"] <= len(rewards)
    assert record["r"] >= sum(rewards) * min_points_per_hit
    assert not EnvStepper(env).can_reset_early


@pytest.mark.parametrize(
    ("create_env", "ends_on_life_loss", "autoreset_mode"),
    [
        (create_wrapped_breakout, True, AutoresetMode.NEXT_STEP),
        (create_unregistered_breakout, True, AutoresetMode.SAME_STEP),
        (create_unregistered_breakout, False, AutoresetMode.NEXT_STEP),
        (create_unregistered_breakout, False, AutoresetMode.SAME_STEP),
    ],
)
def test_ale_that_cannot_be_reconstructed_logs_games(create_env, ends_on_life_loss, autoreset_mode):
    env = GymVecEnv(
        create_env(1, life_loss_info=ends_on_life_loss, reward_clipping=False, autoreset_mode=autoreset_mode)
    )
    assert EnvStepper(env).can_reset_early == (not ends_on_life_loss)
    env.seed(0)
    env.reset()
    for _ in range(2):
        rewards, last_infos = run_game(env)
        assert [info["lives"] for info in last_infos[:-1]] == ([4, 3, 2, 1] if ends_on_life_loss else [])
        assert last_infos[-1]["episode"]["l"] == len(rewards)
        assert last_infos[-1]["terminal_observation"].shape == env.observation_space.shape


def test_asynchronous_ale_is_rejected():
    with pytest.raises(ValueError, match="asynchronous"):
        GymVecEnv(create_registered_ale(2, batch_size=1))


@pytest.mark.parametrize("create_env", [create_wrapped_breakout, create_unregistered_breakout])
def test_episodic_life_is_rejected_if_ale_cannot_be_reconstructed(create_env):
    with pytest.raises(ValueError, match="life_loss_info=True"):
        GymVecEnv(create_env(1, episodic_life=True))
