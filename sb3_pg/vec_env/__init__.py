"""Conversion of the ``env`` argument to a VecEnv, and fast paths for stepping SB3's own VecEnv classes."""

from sb3_pg.vec_env.gym_vec_env import GymVecEnv

__all__ = ["GymVecEnv"]
