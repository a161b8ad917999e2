"""The tasks on which the defaults are scored."""

import itertools
from dataclasses import dataclass, replace

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper

import benchmarks.delayed_envs
import benchmarks.user_envs  # noqa: F401


class CustomWrapper(VecEnvWrapper):
    """It changes nothing, but the envs under a user's wrapper cannot be paused."""

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


CONTAINERS = {
    "native": lambda env_id, n_envs: gym.make_vec(env_id, n_envs, vectorization_mode="vector_entry_point"),
    "dummy": make_vec_env,
    "wrapped": lambda env_id, n_envs: CustomWrapper(make_vec_env(env_id, n_envs)),
}


@dataclass(frozen=True)
class Task:
    env_id: str
    total_timesteps: int
    #: The return that scores 0: that of a random policy, or of an idle one where that is higher.
    zero_return: float
    #: The return that scores 1: the optimum, or the best published score of a tuned on-policy algorithm.
    reference_return: float
    n_eval_episodes: int = 10
    policy: str = "MlpPolicy"
    n_envs: int = 1
    #: For several envs: a key of ``CONTAINERS``.
    container: str = "native"
    #: The training step whose reward is replaced by −1,000,000.
    glitch_step: int | None = None
    #: The Gaussian's mean in a new policy, if it is not the middle of the action range.
    initial_mean: float | None = None

    def create_training_env(self) -> gym.Env | gym.vector.VectorEnv | VecEnv:
        if self.n_envs > 1:
            return CONTAINERS[self.container](self.env_id, self.n_envs)
        env = make_env(self.env_id)
        if self.glitch_step is None:
            return env
        steps = itertools.count()
        return gym.wrappers.TransformReward(env, lambda reward: -1e6 if next(steps) == self.glitch_step else reward)

    def compute_score(self, mean_return: float) -> float:
        return (mean_return - self.zero_return) / (self.reference_return - self.zero_return)


_SUITE_TASKS = (
    Task("Savings-v0", 100_000, 90, 140),
    Task("Growth-v0", 200_000, 1.6, 35.3),
    Task("Maintenance-v0", 200_000, 28_000, 41_000, 30, "MaskableMultiInputPolicy"),
    Task("LongAnswer-v0", 50_000, 0.9, 1),
    Task("RareLoss-v0", 20_000, -1.01, 1, 2000),
    Task("Inventory-v0", 100_000, 65_000, 98_500, 100),
    Task("Battery-v0", 100_000, 0, 2_500_000),
    Task("Acrobot-v1", 200_000, -499, -73.5, 30),
    Task("MountainCar-v0", 300_000, -200, -107, 30),
    Task("MountainCarContinuous-v0", 200_000, -33, 92.5),
    Task("CliffWalking-v1", 100_000, -200, -13),
    Task("FrozenLake8x8-v1", 500_000, 0, 0.91, 300),
    Task("Taxi-v4", 1_000_000, -200, 7.9, 100),
    Task("MiniGrid-DoorKey-5x5-v0", 200_000, 0.04, 0.96, 30),
    Task("MinAtar/Breakout-v1", 1_000_000, 0.5, 15, 30),
    Task("Pendulum-v1", 100_000, -1230, -163, 30),
    Task("LunarLander-v3", 500_000, -180, 242, 30),
    Task("LunarLanderContinuous-v3", 500_000, -210, 271, 30),
    Task("BipedalWalker-v3", 500_000, -99, 300),
    Task("Swimmer-v5", 500_000, 0, 366),
    Task("Hopper-v5", 500_000, 17, 3618),
    Task("Walker2d-v5", 1_000_000, 1, 4933),
    Task("HalfCheetah-v5", 1_000_000, -280, 5819),
    Task("Ant-v5", 1_000_000, -60, 4982),
)
SUITE = {task.env_id: task for task in _SUITE_TASKS}
#: Further tasks, which are scored only by name.
ALL_TASKS = SUITE | {
    "CartPole-v1": Task("CartPole-v1", 100_000, 22, 500),
    "FrozenLake-v1": Task("FrozenLake-v1", 100_000, 0.01, 0.74, 1000),
    "Reacher-v5": Task("Reacher-v5", 100_000, -43, -3.6, 100),
    "Pendulum-x16": Task("Pendulum-v1", 200_000, -1230, -163, 30, n_envs=16, container="dummy"),
    "Pendulum-x64": Task("Pendulum-v1", 400_000, -1230, -163, 30, n_envs=64, container="dummy"),
    "CartPole-glitch": Task("CartPole-v1", 30_000, 22, 500, glitch_step=2000),
    "Inventory-saturated": Task("Inventory-v0", 100_000, 65_000, 98_500, 100, initial_mean=600.0),
}
for _env_count in (16, 64, 256, 1024):
    _step_count = max(100_000, 2000 * _env_count)
    ALL_TASKS[f"CartPole-x{_env_count}"] = Task("CartPole-v1", _step_count, 22, 500, n_envs=_env_count)
    ALL_TASKS[f"CartPole-x{_env_count}-long"] = Task("CartPole-v1", 3 * _step_count, 22, 500, n_envs=_env_count)
    for _container in ("dummy", "wrapped"):
        _task = replace(ALL_TASKS[f"CartPole-x{_env_count}"], container=_container)
        ALL_TASKS[f"CartPole-x{_env_count}-{_container}"] = _task
#: Time limits for the envs that are registered without one.
TIME_LIMITS = {"CliffWalking-v1": 200, "MinAtar/Breakout-v1": 5000}


def make_env(env_id: str) -> gym.Env:
    """Given an id, SB3 would set a render mode, in which the landers also simulate their exhaust."""
    if "MiniGrid" in env_id:
        import minigrid.wrappers

        grid_env = minigrid.wrappers.ImgObsWrapper(gym.make(env_id))
        return gym.wrappers.FlattenObservation(grid_env)
    if "MinAtar" in env_id and env_id not in gym.registry:
        from minatar.gym import register_envs

        register_envs()
    return gym.make(env_id, max_episode_steps=TIME_LIMITS.get(env_id))
