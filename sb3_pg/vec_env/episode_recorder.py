"""The episode statistics of a ``GymVecEnv``."""

import numpy as np

from sb3_pg.vec_env.atari import AtariGameTracker


class EpisodeRecorder:
    """Sums each env's rewards and steps, and adds ``info["episode"]`` as ``Monitor`` does.

    :param envs_record_episodes: Whether wrappers of the single envs add that entry themselves.
    """

    def __init__(self, n_envs: int, envs_record_episodes: bool, atari: AtariGameTracker | None) -> None:
        self.envs_record_episodes = envs_record_episodes
        self.returns = np.zeros(n_envs)
        self.lengths = np.zeros(n_envs, np.int64)
        self._atari = atari

    def reset(self) -> None:
        self.returns[:] = 0
        self.lengths[:] = 0

    def discard_reset_steps(self, env_indices: np.ndarray) -> None:
        """The last step of these envs was an autoreset, which belongs to no episode."""
        self.lengths[env_indices] -= 1
        if self._atari is None:  # Reward wrappers also pay for that step. An Atari game may continue through it.
            self.returns[env_indices] = 0

    def record_episodes(
        self, env_indices: np.ndarray, terminated: list[bool], infos: list[dict], elapsed_seconds: float
    ) -> None:
        """Add the records to the last infos of the episodes that have just ended."""
        atari = self._atari
        returns = self.returns[env_indices].tolist()
        lengths = self.lengths[env_indices].tolist()
        self.returns[env_indices] = 0
        self.lengths[env_indices] = 0
        for env_index, is_terminated, info, episode_return, length in zip(
            env_indices.tolist(), terminated, infos, returns, lengths, strict=True
        ):
            if atari and is_terminated and not atari.is_game_over(env_index, info):
                self.returns[env_index] = episode_return
                self.lengths[env_index] = length
                info.pop("episode", None)
                continue
            # An inner record is preferred, since reward wrappers have not changed it. The length shows whether
            # a vector RecordEpisodeStatistics has counted correctly, which depends on Gymnasium's version.
            has_valid_record = "episode" in info and atari is None and info["episode"].get("l") == length
            if not (self.envs_record_episodes or has_valid_record):
                info["episode"] = {"r": episode_return, "l": length, "t": elapsed_seconds}
