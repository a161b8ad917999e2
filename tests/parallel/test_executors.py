"""Episodes in this process, on threads and on a Dask cluster."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_pg import REINFORCE, REINFORCEBaseline
from sb3_pg.cli import main
from tests.envs import IMAGE_SPACE, MaskedEnv, RecallEnv, ScriptedEnv
from tests.helpers import HookCallback, get_weights
from tests.parallel.envs import KillWorkerOnce, RaiseOnStep
from tests.vec_envs import CounterEnv, create_counter_factories


@pytest.fixture(scope="module")
def client():
    """Its workers are forked from a server that has done their imports once."""
    dask = pytest.importorskip("dask")
    distributed = pytest.importorskip("distributed")
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        distributed.utils.get_mp_context().set_forkserver_preload(["distributed", "pandas", "sb3_pg", "scipy.linalg"])
        cluster = distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        )
        with cluster, distributed.Client(cluster) as client:
            yield client


@pytest.fixture
def dask_executor(client):
    return client.get_executor(pure=False)


#: Each gives the policy, the env and further arguments.
SETUPS = {
    "id": lambda: ("MlpPolicy", "CartPole-v1", {"n_steps": 50}),
    "normalised": lambda: (
        "MlpPolicy",
        VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 2)), 2),
        {"n_episodes": 3},
    ),
    "masks": lambda: ("MaskableMlpPolicy", MaskedEnv(), {"n_episodes": 6}),
    "lstm": lambda: ("MlpLstmPolicy", RecallEnv, {"policy_kwargs": {"lstm_hidden_size": 8}, "n_episodes": 6}),
    "gsde": lambda: ("MlpPolicy", partial(gym.make, "Pendulum-v1", 10), {"use_sde": True, "n_episodes": 4}),
    "cnn": lambda: (
        "CnnPolicy",
        partial(ScriptedEnv, observation_space=IMAGE_SPACE),
        {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}, "n_episodes": 6},
    ),
}


def train(setup_name="id", callback=None, total_episodes=12, **worker_arguments):
    policy, env, arguments = SETUPS[setup_name]()
    model = REINFORCEBaseline(policy, env, seed=5, **arguments, **worker_arguments)
    return model.learn(callback=callback, total_episodes=total_episodes)


@pytest.mark.parametrize("setup_name", SETUPS)
def test_seed_gives_the_same_weights_on_any_executor(setup_name, dask_executor):
    expected = get_weights(train(setup_name, n_workers=0))
    with ThreadPoolExecutor(3) as thread_executor:
        assert_array_equal(get_weights(train(setup_name, executor=thread_executor)), expected)
    assert_array_equal(get_weights(train(setup_name, executor=dask_executor)), expected)


def test_cli_accepts_worker_count_or_scheduler(client):
    pytest.importorskip("rl_zoo3")
    for flags in (["--n-workers", "0"], ["--scheduler", client.scheduler.address]):
        main(["train", "-n", "300", "--seed", "1", *flags])
    local_model = REINFORCEBaseline.load("logs/reinforce_baseline/CartPole-v1_1/CartPole-v1")
    cluster_model = REINFORCEBaseline.load("logs/reinforce_baseline/CartPole-v1_2/CartPole-v1")
    assert_array_equal(get_weights(cluster_model), get_weights(local_model))
    assert load_results("logs/reinforce_baseline/CartPole-v1_2").l.sum() == cluster_model.num_timesteps


def test_env_exception_includes_worker_traceback(dask_executor):
    with pytest.raises(KeyError, match="simulator failure") as error:
        REINFORCE("MlpPolicy", RaiseOnStep(), executor=dask_executor).learn(100)
    assert 'raise KeyError("simulator failure")' in str(error.value.__cause__)


def test_saved_model_excludes_executor(dask_executor):
    train(executor=dask_executor, total_episodes=1).save("model")
    assert b"distributed" not in Path("model.zip").read_bytes()
    assert REINFORCEBaseline.load("model", "CartPole-v1").learn(1).executor is None


def test_killed_and_added_workers_do_not_change_weights(tmp_path, client, dask_executor):
    def add_worker(_):
        client.cluster.scale(3)
        client.wait_for_workers(3)

    marker_path = tmp_path / "killed"
    create_model = partial(REINFORCE, "MlpPolicy", seed=0)
    expected = get_weights(create_model(KillWorkerOnce(marker_path), n_workers=0).learn(500))
    model = create_model(KillWorkerOnce(marker_path), executor=dask_executor).learn(
        500, HookCallback(on_rollout_end=add_worker)
    )
    assert marker_path.exists()
    assert_array_equal(get_weights(model), expected)


def test_callback_sees_consecutive_steps_in_rows():
    rewards = []
    model = REINFORCE("MlpPolicy", DummyVecEnv(create_counter_factories(2, (2, 3))), n_episodes=4, n_workers=0)
    model.learn(1, HookCallback(lambda callback: rewards.append(callback.locals["rewards"].tolist())))
    assert rewards == [[1, 2], [3, 1], [2, 1], [2, 1], [2, 3]]
    assert [(record["r"], record["l"]) for record in model.ep_info_buffer] == [(6, 3), (3, 2), (3, 2), (6, 3)]
    assert model.num_timesteps == 10
    assert model.logger.name_to_value["rollout/discarded_fraction"] == 0


def test_sb3_callbacks_keep_their_frequency():
    assert len(train(callback=StopTrainingOnMaxEpisodes(5), n_workers=0).ep_info_buffer) == 5
    evaluation = EvalCallback(make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=50, log_path=".")
    train(callback=[CheckpointCallback(50, "."), evaluation], n_workers=0)
    assert list(np.load("evaluations.npz")["timesteps"][:2]) == [50, 100]
    assert REINFORCEBaseline.load("rl_model_100_steps").num_timesteps == 100


def test_vec_normalize_is_updated_only_between_batches():
    env = VecNormalize(make_vec_env(CounterEnv), gamma=1)
    model = REINFORCE("MlpPolicy", env, n_workers=0, n_episodes=50).learn(1)
    assert_allclose(model.rollout_buffer.observations[:3, 2], [0, 1, 2], atol=0.05)
    assert env.obs_rms.mean[2] == pytest.approx(1, abs=0.01)
    assert env.ret_rms.mean == pytest.approx(10 / 3, abs=0.01)
    assert_allclose(model.learn(1).rollout_buffer.observations[:3, 2], [-(1.5**0.5), 0, 1.5**0.5], atol=0.02)


def test_resumed_run_matches_uninterrupted_run():
    create_model = partial(REINFORCE, "MlpPolicy", "CartPole-v1", 1e-3, target_kl=0.01, n_steps=80, n_workers=0, seed=0)
    create_model().learn(200).save("model")
    resumed = REINFORCE.load("model", "CartPole-v1", n_workers=0).learn(200, reset_num_timesteps=False)
    assert_array_equal(get_weights(resumed), get_weights(create_model().learn(resumed.num_timesteps)))
