"""``--vec-env gymnasium`` and ``--vec-env envpool``."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import load_results

from tests.zoo.helpers import read_evaluation_timesteps, read_saved_config, run_command

# isort: split
from sb3_pg.validation import UsageError
from sb3_pg.zoo import atari
from sb3_pg.zoo.vector_envs import VectorEnvFactory

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
WRAPPER_PATH = "stable_baselines3.common.atari_wrappers.AtariWrapper"
ATARI_SETTINGS = {"env_wrapper": [WRAPPER_PATH], "frame_stack": 4}
SMALL_IMAGE_OVERRIDE = f"""'env_wrapper:{{"{WRAPPER_PATH}": dict(screen_size=36)}}'"""


@pytest.fixture(params=["gymnasium", "envpool"])
def library(request):
    pytest.importorskip(request.param)
    return request.param


def test_vector_env_logs_raw_returns(library):
    run_command(f"train -n 100 --vec-env {library} --eval-freq 100 --eval-episodes 1 -params n_envs:4 normalize:True")
    episodes = load_results("logs/reinforce_baseline/CartPole-v1_1")
    assert len(episodes) > 4
    assert (episodes.r == episodes.l).all()


@pytest.mark.parametrize(
    ("library", "env_id", "key", "expected"),
    [("gymnasium", "Short-v0", "sold", 7), ("envpool", "CartPole-v1", "env_id", 0)],
)
def test_monitor_kwargs_reach_the_monitor_file(library, env_id, key, expected):
    pytest.importorskip(library)
    override = f"""'monitor_kwargs:dict(info_keywords=("{key}",))'"""
    run_command(f"train --env {env_id} -n 2 --vec-env {library} -params n_steps:2 {override}")
    assert set(load_results(f"logs/reinforce_baseline/{env_id}_1")[key]) == {expected}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-params 'env_wrapper:\"gymnasium.wrappers.ClipReward\"'", "cannot apply the config's env_wrapper"),
        ("-params 'monitor_kwargs:dict(reset_keywords=[\"a\"])'", "cannot record the reset_keywords"),
        ("--algo ppo", "ppo cannot use"),
    ],
)
def test_unsupported_setting_is_a_usage_error(flags, message):
    with pytest.raises(SystemExit, match=message):
        run_command(f"train -n 2 --vec-env gymnasium {flags}")


def test_atari_is_trained_evaluated_and_enjoyed_in_the_vector_env(library, recorded_models, capsys):
    flags = "--algo a2c_td --env ALE/Alien-v5"
    overrides = f"""n_envs:1 n_steps:40 {SMALL_IMAGE_OVERRIDE} 'callback:"tests.zoo.helpers.RecordSettings"'"""
    run_command(
        f"train {flags} --vec-env {library} --seed {2**32 - 2} -n 40 --eval-freq 40 --eval-episodes 1 "
        f"--eval-env-kwargs max_num_frames_per_episode:60 -params {overrides}"
    )
    assert recorded_models[0]["observation_space"].shape == (4, 36, 36)
    assert recorded_models[0]["rewards"] == {0, 1}  # The game pays 10 or more.
    assert read_evaluation_timesteps("logs/a2c_td/ALE-Alien-v5_1") == [40]
    # 60 frames at 4 for each step: the id's own frame skip is not applied on top of the wrapper's.
    assert np.load("logs/a2c_td/ALE-Alien-v5_1/evaluations.npz")["ep_lengths"].tolist() == [[15]]
    assert read_saved_config("a2c_td", "ALE-Alien-v5")["env_kwargs"] == {"frameskip": 1}
    run_command(f"enjoy {flags} --no-render -n 6 --env-kwargs max_num_frames_per_episode:20")
    assert "Atari Episode Length 5" in capsys.readouterr().out


@pytest.fixture(scope="module")
def reference_step_count():
    """The steps in which an agent that does nothing loses three lives of Breakout under ``AtariWrapper``."""
    reference = AtariWrapper(gym.make("BreakoutNoFrameskip-v4"))
    reference.reset(seed=0)
    episode_count = 0
    step_count = 0
    while episode_count < 3:
        step_count += 1
        if reference.step(0)[2]:
            episode_count += 1
            reference.reset()
    return step_count


def test_atari_ends_an_episode_and_fires_at_each_life_as_the_wrapper_does(library, reference_step_count):
    """Breakout waits for FIRE, so an agent that does nothing loses a second life only if the reset presses it."""
    env = VectorEnvFactory.from_settings(library, "BreakoutNoFrameskip-v4", ATARI_SETTINGS).create_env(1, 0, {})
    env.seed(0)
    env.reset()
    steps = [env.step(np.zeros(1, int)) for _ in range(reference_step_count + 10)]
    assert sum(dones[0] for _, _, dones, _ in steps) == 3
    assert not any("episode" in infos[0] for _, _, _, infos in steps)  # The game has five lives.


def test_wrapper_arguments_are_translated():
    wrapper_kwargs = {
        "noop_max": 0,
        "frame_skip": 3,
        "screen_size": 40,
        "terminal_on_life_loss": False,
        "clip_reward": False,
        "action_repeat_probability": 0.5,
    }
    preprocessing = atari.read_preprocessing({"env_wrapper": {AtariWrapper: wrapper_kwargs}})
    env_kwargs = {"frameskip": 2, "max_num_frames_per_episode": 60, "img_width": 50}
    common = {
        "noop_max": 1,
        "img_height": 40,
        "img_width": 50,
        "stack_num": 1,
        "episodic_life": False,
        "full_action_space": False,
        "repeat_action_probability": 1 - 0.75 * 0.5,
    }
    assert atari.get_envpool_options("ALE/MsPacman-v5", env_kwargs, preprocessing) == common | {
        "task_id": "MsPacman-v5",
        "frame_skip": 6,
        "reward_clip": False,
        "max_episode_steps": 10,
    }
    assert atari.get_ale_options("ALE/MsPacman-v5", env_kwargs, preprocessing) == common | {
        "game": "ms_pacman",
        "frameskip": 6,
        "maxpool": True,
        "reward_clipping": False,
        "max_num_frames_per_episode": 60,
    }


def test_random_frame_skip_is_rejected():
    with pytest.raises(UsageError, match=r"frameskip=\(2, 5\)"):
        atari.get_ale_options("Pong-v4", {}, atari.read_preprocessing(ATARI_SETTINGS))


def test_unknown_atari_vector_env_kwargs_are_reported(library):
    factory = VectorEnvFactory.from_settings(library, "ALE/Pong-v5", ATARI_SETTINGS)
    with pytest.raises(UsageError, match=r"'obs_type'.*--vec-env dummy"):
        factory.create_env(1, 0, {"obs_type": "ram"})
