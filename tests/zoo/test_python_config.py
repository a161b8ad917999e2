"""Python configs that define their own classes and functions."""

import os
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import A2C

import sb3_pg
from tests.helpers import run_python
from tests.zoo.helpers import load_model, read_saved_config, run_command, run_suggested_command

CONFIG = """
import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

FACTOR = 3

class CustomExtractor(FlattenExtractor):
    pass

class CustomPolicy(ActorCriticPolicy):
    pass

class MultiplyReward(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, FACTOR * reward, *rest

def add_reward(env, amount):
    return gym.wrappers.TransformReward(env, lambda reward: reward + amount)

class PrintStart(BaseCallback):
    def _on_training_start(self):
        print("class callback at", self.num_timesteps)

    def _on_step(self):
        return True

def print_rewards(locals_, globals_):
    print("function callback", locals_["rewards"])
    return True

hyperparams = {
    "default": dict(
        policy=CustomPolicy,
        policy_kwargs=dict(features_extractor_class=CustomExtractor),
        n_timesteps=2,
        vf_learning_rate=lambda progress: FACTOR * 1e-4,
        env_wrapper=[MultiplyReward, {add_reward: dict(amount=2)}],
        env_kwargs=dict(max_episode_steps=1),
        callback=[PrintStart, print_rewards],
    )
}
"""
# A process takes seconds to start, so this one also checks that the Zoo is optional.
NEW_PROCESS_SCRIPT = """
import runpy, sys
import sb3_pg

assert not {"rl_zoo3", "sb3_pg.zoo", "sb3_pg.benchmark"} & set(sys.modules)
sys.modules["rl_zoo3"] = None
sys.argv[1:] = ["train"]
try:
    runpy.run_module("sb3_pg", run_name="__main__")
except SystemExit as error:
    print(error.code)
del sys.modules["rl_zoo3"]

modules_before_zoo = set(sys.modules)
from sb3_pg.cli import main
main("enjoy --algo a2c_td --no-render -n 1".split())
main("train --algo a2c_td -i logs/a2c_td/CartPole-v1_1/CartPole-v1.zip".split())
assert "matplotlib.pyplot" not in set(sys.modules) - modules_before_zoo
"""


def test_run_is_enjoyed_and_resumed_in_a_new_process_without_its_config():
    Path("custom.py").write_text(CONFIG)
    run_command("train --algo a2c_td --conf-file custom.py")
    Path("custom.py").unlink()
    variables = os.environ | {"PYTHONPATH": str(Path(sb3_pg.__file__).parent.parent)}
    output = run_python(NEW_PROCESS_SCRIPT, env=variables)
    assert 'pip install "sb3-pg[zoo]"' in output
    assert "Episode Reward: 5.00" in output
    assert "class callback at 2" in output
    assert output.count("function callback [5.]") == 2
    model = load_model("a2c_td", run_id=2)
    assert model.history.lengths.tolist() == [1] * 4
    assert type(model.policy).__name__ == "CustomPolicy"


def test_best_trial_of_a_python_config_trains(capsys):
    Path("custom.py").write_text(CONFIG)
    run_command("train --algo a2c_td -conf custom.py -optimize --n-trials 2 --eval-episodes 1 --no-optim-plots")
    Path("custom.py").unlink()
    run_suggested_command(capsys.readouterr().out)
    assert "function callback [5.]" in capsys.readouterr().out
    assert load_model("a2c_td").vf_learning_rate(1.0) == pytest.approx(3e-4)
    run_command("variance --algo a2c_td --env CartPole-v1 --n-episodes 4")


def test_unpicklable_setting_is_omitted_with_a_warning():
    Path("custom.py").write_text(
        "import threading\n"
        "lock = threading.Lock()\n"
        "hyperparams = {'default': dict(policy='MlpPolicy', n_timesteps=2, callback=lambda *_: not lock.locked())}\n"
    )
    with pytest.warns(UserWarning, match="callback cannot be pickled"):
        run_command("train --algo a2c_td --conf-file custom.py")
    assert read_saved_config("a2c_td") == {"policy": "MlpPolicy", "n_timesteps": 2}


def test_env_kwargs_reach_the_evaluation():
    Path("custom.py").write_text(
        "hyperparams = {'default': dict(policy='MlpPolicy', n_timesteps=6, env_kwargs={'max_episode_steps': '3'})}"
    )
    run_command("train --algo a2c_td -conf custom.py --eval-freq 6 --eval-episodes 1")
    assert np.load("logs/a2c_td/CartPole-v1_1/evaluations.npz")["ep_lengths"].tolist() == [[3]]


def test_zoo_algorithm_takes_a_schedule_function():
    Path("custom.py").write_text(
        "hyperparams = {'default': dict(policy='MlpPolicy', n_timesteps=2, n_steps=2, learning_rate=lambda _: 0.25)}"
    )
    run_command("train --algo a2c -conf custom.py")
    assert A2C.load("logs/a2c/CartPole-v1_1/CartPole-v1.zip").lr_schedule(0.5) == 0.25
