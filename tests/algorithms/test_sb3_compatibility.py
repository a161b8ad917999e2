"""The behaviour that a script written for SB3's PPO relies on."""

import csv
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize
from torch import nn

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import ACTION_SPACES, RecallEnv, ScriptedEnv
from tests.helpers import (
    ADAM_KWARGS,
    SMALL_NETWORK_KWARGS,
    HookCallback,
    get_actor_weights,
    get_named_weights,
    get_weights,
)
from tests.policy_cases import (
    CNN_KWARGS,
    DICT_SPACE,
    EPISODES,
    LSTM_KWARGS,
    POLICY_CASES,
    DeterministicPolicy,
    LinearExtractor,
    parametrize_algorithm_and_backend,
)


def read_csv_log():
    return list(csv.DictReader(Path("logs/progress.csv").read_text().splitlines()))


@pytest.mark.parametrize("name", POLICY_CASES)
def test_policy_trains_saves_and_evaluates(algorithm, name):
    policy, space, policy_kwargs = POLICY_CASES[name]
    env = make_vec_env(lambda: ScriptedEnv(EPISODES, observation_space=space), 2)
    n_steps = 1 if algorithm is A2C else 5
    model = algorithm(policy, env, n_steps=n_steps, policy_kwargs=policy_kwargs, ent_coef=0.01, seed=0)
    before = get_named_weights(model)
    after = get_named_weights(model.learn(16 if algorithm is A2C else 30))

    unchanged_keys = {key for key in before if torch.equal(before[key], after[key])}
    critic_keys = {key for key in before if any(part in key for part in ("value", "vf_", "critic"))}
    assert unchanged_keys == (critic_keys if algorithm is REINFORCE else set())
    assert isinstance(model, OnPolicyAlgorithm)
    assert isinstance(model.rollout_buffer, RolloutBuffer)
    assert len(next(model.rollout_buffer.get(2)).returns) == 2
    model.save("model")
    assert evaluate_policy(algorithm.load("model"), model.get_env(), 6)[0] == pytest.approx(17 / 3)


def test_custom_forward_selects_actions(algorithm):
    class ConstantActionPolicy(ActorCriticPolicy):
        def forward(self, obs, deterministic=False):
            actions, values, log_probs = super().forward(obs, deterministic)
            return torch.ones_like(actions), values, log_probs

    assert algorithm(ConstantActionPolicy, "CartPole-v1", n_steps=20).learn(20).rollout_buffer.actions.all()


@pytest.mark.parametrize("squash_output", [False, True])
def test_gsde_resamples_noise_on_every_step_by_default(algorithm, squash_output):
    def count_distinct_actions(**kwargs):
        env = ScriptedEnv([([1.0] * 8, "terminated")], ACTION_SPACES["Box"], spaces.Discrete(1))
        policy_kwargs = {"squash_output": squash_output, "log_std_init": -2}
        algorithm("MlpPolicy", env, use_sde=True, n_steps=8, policy_kwargs=policy_kwargs, **kwargs).learn(1)
        return len(np.unique(env.recorded_episodes[0]["actions"], axis=0))

    assert count_distinct_actions() == 8
    assert count_distinct_actions(sde_sample_freq=4) == 2
    assert count_distinct_actions(sde_sample_freq=-1) == 1


@pytest.mark.parametrize(
    ("base_class", "policy", "space"),
    [(RolloutBuffer, "MlpPolicy", None), (DictRolloutBuffer, "MultiInputPolicy", DICT_SPACE)],
)
def test_custom_rollout_buffer_is_used(algorithm, base_class, policy, space):
    class RewardScalingBuffer(base_class):
        def __init__(self, *args, scale, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = scale

        def add(self, obs, action, reward, episode_start, value, log_prob):
            assert value.shape == (1, 1)
            assert log_prob < 0
            super().add(obs, action, reward * self.scale, episode_start, value, log_prob)

        def compute_returns_and_advantage(self, last_values, dones):
            super().compute_returns_and_advantage(last_values, dones)
            self.advantages[:] = 0

    model = algorithm(
        policy,
        ScriptedEnv([([1], "terminated")], observation_space=space),
        ent_coef=0,
        n_steps=2,
        scale_observations=False,
        policy_kwargs=ADAM_KWARGS,
        rollout_buffer_class=RewardScalingBuffer,
        rollout_buffer_kwargs={"scale": 7},
    )
    before = get_named_weights(model)["action_net.weight"]
    assert isinstance(model.learn(1).rollout_buffer, RewardScalingBuffer)
    assert_array_equal(model.rollout_buffer.returns, 7)
    assert_array_equal(get_named_weights(model)["action_net.weight"], before)


def test_callback_receives_sb3_locals_once_per_vector_step(algorithm, backend):
    layouts = []

    def record_layout(callback):
        variables = callback.locals
        names = ["obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "rewards", "dones"]
        layouts.append({name: (variables[name].shape, variables[name].dtype) for name in names})
        assert set(names) | {"self", "env", "infos", "rollout_buffer", "total_timesteps"} <= set(variables)
        assert_array_equal(variables["obs_tensor"], callback.model._last_obs)
        actions = torch.tensor(variables["actions"])
        values, log_probs, _ = callback.model.policy.evaluate_actions(variables["obs_tensor"], actions)
        torch.testing.assert_close(variables["values"], values)
        torch.testing.assert_close(variables["log_probs"], log_probs)

    sb3.A2C("MlpPolicy", make_vec_env("CartPole-v1", 3), n_steps=1).learn(3, HookCallback(record_layout))
    expected_layout = layouts.pop()
    env = make_vec_env("CartPole-v1", 3)
    kwargs = {} if algorithm is A2C else {"n_episodes": 3}
    model = algorithm("MlpPolicy", env, backend=backend, seed=0, **kwargs)
    model.learn(30 if algorithm is A2C else 1, HookCallback(record_layout))
    assert layouts == [expected_layout] * max(env.env_method("get_total_steps"))


def test_callback_can_modify_rewards(algorithm):
    callback = HookCallback(lambda callback: callback.locals["rewards"].fill(3))
    assert_array_equal(algorithm("MlpPolicy", "CartPole-v1").learn(1, callback).rollout_buffer.rewards, 3)


@parametrize_algorithm_and_backend
def test_max_episodes_callback_stops_at_exact_count(algorithm, backend):
    model = algorithm("MlpPolicy", "CartPole-v1", backend=backend).learn(10**6, callbacks.StopTrainingOnMaxEpisodes(5))
    (episode_lengths,) = model.get_env().env_method("get_episode_lengths")
    assert len(episode_lengths) == len(model.ep_info_buffer) == 5
    assert sum(episode_lengths) == model.num_timesteps


@parametrize_algorithm_and_backend
def test_builtin_callbacks_work_with_vec_normalize_and_progress_bar(algorithm, backend):
    def create_env():
        env_kwargs = {"max_episode_steps": 15}
        env = make_vec_env("CartPole-v1", 2, env_kwargs=env_kwargs, wrapper_class=lambda monitor: monitor.env)
        return VecNormalize(VecMonitor(env))

    eval_callback = callbacks.EvalCallback(
        create_env(),
        callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(1e9),
        callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(100),
        n_eval_episodes=2,
        eval_freq=25,
        log_path=".",
        best_model_save_path=".",
    )
    periodic_callback = HookCallback()
    callback_list = [
        eval_callback,
        callbacks.CheckpointCallback(50, ".", save_vecnormalize=True),
        callbacks.EveryNTimesteps(40, periodic_callback),
        callbacks.LogEveryNTimesteps(50),
    ]
    model = algorithm("MlpPolicy", create_env(), backend=backend).learn(200, callback_list, progress_bar=True)
    assert list(np.load("evaluations.npz")["timesteps"][:4]) == [50, 100, 150, 200]
    assert periodic_callback.n_calls == model.num_timesteps // 40

    loaded_env = VecNormalize.load("rl_model_vecnormalize_100_steps.pkl", create_env().venv)
    resumed = algorithm.load("rl_model_100_steps", loaded_env)
    assert resumed.learn(1, reset_num_timesteps=False).num_timesteps > 100
    stop_callback = callbacks.EvalCallback(create_env(), callbacks.StopTrainingOnRewardThreshold(0), eval_freq=5)
    assert model.learn(10**6, stop_callback).num_timesteps == 10


@parametrize_algorithm_and_backend
def test_logs_use_sb3_keys(algorithm, backend):
    model = algorithm("MlpPolicy", "CartPole-v1", n_steps=10, tensorboard_log="tensorboard", backend=backend).learn(100)
    (event_file,) = Path("tensorboard", f"{algorithm.__name__}_1").iterdir()
    assert b"rollout/ep_rew_mean" in event_file.read_bytes()

    model.set_logger(configure("logs", ["csv"]))
    model.learn(100)
    row = read_csv_log()[-1]
    keys = "rollout/ep_rew_mean rollout/ep_len_mean time/fps train/entropy_loss train/policy_loss train/learning_rate"
    assert all(np.isfinite(float(row[key])) for key in keys.split())
    assert int(row["time/total_timesteps"]) == model.num_timesteps
    assert float(row["rollout/discarded_fraction"]) == 0
    assert ("train/value_loss" in row) == (algorithm is not REINFORCE)


@pytest.mark.parametrize("algorithm", [A2C, REINFORCEBaseline])
def test_log_every_n_timesteps_includes_value_loss(algorithm):
    model = algorithm("MlpPolicy", ScriptedEnv(), n_steps=3)
    model.set_logger(configure("logs", ["csv"]))
    model.learn(30, callbacks.LogEveryNTimesteps(10), log_interval=None)
    assert [float(row["train/value_loss"]) > 0 for row in read_csv_log()] == [True] * 3


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_parameters_round_trip_through_ppo(algorithm, env, backend):
    model = algorithm("MlpPolicy", env, n_steps=10, backend=backend, policy_kwargs=SMALL_NETWORK_KWARGS).learn(20)
    ppo = sb3.PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs=model.policy_kwargs)
    ppo.set_parameters(model.get_parameters())
    assert_array_equal(get_weights(ppo), get_weights(model))
    ppo.learn(8).save("ppo")
    model.set_parameters("ppo")
    assert_array_equal(get_weights(model), get_weights(ppo))
    assert (get_actor_weights(model.learn(10)) != get_actor_weights(ppo)).any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_sb3_onnx_recipe_matches_predict(algorithm):

    model = algorithm("MlpPolicy", "Pendulum-v1", n_steps=25, policy_kwargs=SMALL_NETWORK_KWARGS).learn(50)
    obs = np.array([[0.3, -0.2, 1.0]], np.float32)
    module = DeterministicPolicy(model.policy)
    torch.onnx.export(module, torch.tensor(obs), "policy.onnx", input_names=["input"], dynamo=False)
    actions = pytest.importorskip("onnxruntime").InferenceSession("policy.onnx").run(None, {"input": obs})[0]
    # Unlike the recipe, predict clips to the action space.
    assert_allclose(actions.clip(-2, 2), model.predict(obs, deterministic=True)[0], atol=1e-6)


@pytest.mark.parametrize("algorithm", [REINFORCE, A2C])  # REINFORCEBaseline collects as REINFORCE does.
def test_atari_env_is_reset_only_once_across_learn_calls(algorithm):
    pytest.importorskip("ale_py")
    env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0, wrapper_kwargs={"screen_size": 36}), 2)
    kwargs = {} if algorithm is A2C else {"n_episodes": 2}
    model = algorithm("CnnPolicy", env, policy_kwargs=CNN_KWARGS, seed=0, **kwargs)
    env.reset = Mock(wraps=env.reset)
    model.learn(1)
    model.learn(1, reset_num_timesteps=False)
    model.learn(1, reset_num_timesteps=False)
    assert model._n_updates > 1
    assert env.reset.call_count == 1  # Under EpisodicLifeEnv, a second reset would not start a new life.
    assert model.rollout_buffer.observations.dtype == np.uint8


def test_lstm_solves_memory_task_and_mlp_does_not(algorithm):
    def compute_mean_return(policy, policy_kwargs):
        model = algorithm(policy, make_vec_env(RecallEnv, 16), 0.01, n_steps=3, policy_kwargs=policy_kwargs, seed=0)
        return evaluate_policy(model.learn(2500), make_vec_env(RecallEnv, 10, seed=1), 100)[0]

    assert compute_mean_return("MlpLstmPolicy", LSTM_KWARGS | {"net_arch": []}) == 1
    assert compute_mean_return("MlpPolicy", SMALL_NETWORK_KWARGS) < 0.65


# The quickstart test in tests/test_docs.py makes the same run and assertion for REINFORCEBaseline.
# A2C's return has temporary drops after it has solved the task (see docs/a2c.md), so it is evaluated early.
@pytest.mark.parametrize(("algorithm", "step_count"), [(REINFORCE, None), (A2C, 25_000)])
def test_defaults_solve_cartpole(algorithm, step_count):
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0).learn(step_count)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 20, seed=1), 20)[0] >= 450


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [(A2C, {}), (REINFORCE, {"n_episodes": 1}), (REINFORCEBaseline, {"n_episodes": 2, "batch_size": 1})],
)
def test_batch_norm_trains_on_single_sample_batches(algorithm, kwargs):
    class BatchNormExtractor(LinearExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.layer = nn.Sequential(self.layer, nn.BatchNorm1d(5))

    env = ScriptedEnv([([1], "terminated")])
    policy_kwargs = {"features_extractor_class": BatchNormExtractor}
    model = algorithm("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=0, **kwargs).learn(8)
    batch_norm = model.policy.features_extractor.layer[1]
    assert batch_norm.running_mean.any()
    assert batch_norm.running_var.isfinite().all()
    assert batch_norm.bias.any()
    assert not batch_norm.training
    assert np.isfinite(get_weights(model)).all()
