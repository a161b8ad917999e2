"""Which resets a VecEnv supports."""

from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_pg import sb3_internals
from sb3_pg.vec_env.gym_vec_env import GymVecEnv


def can_reset_early(container: VecEnv) -> bool:
    """Whether the envs may be reset in mid-episode.

    ``Monitor(allow_early_resets=False)`` raises an error then, and ``EpisodicLifeEnv`` continues the game.
    """
    if not getattr(container, "allow_early_resets", True):
        return False
    try:
        return not sb3_internals.has_wrapper_forbidding_early_reset(container)
    except (NotImplementedError, AttributeError):  # A custom VecEnv may have no single envs.
        return True


def accepts_individual_seeds(container: VecEnv) -> bool:
    """Whether each env can be reset with an arbitrary seed."""
    if isinstance(container, GymVecEnv):
        return container.seeds_each_env
    return isinstance(container, (DummyVecEnv, SubprocVecEnv))
