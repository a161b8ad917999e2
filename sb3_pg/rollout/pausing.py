"""The state of paused envs, which observers see as if every env had stepped."""

from collections.abc import Sequence

import numpy as np

from sb3_pg.data import observations
from sb3_pg.data.observations import Observations
from sb3_pg.rollout.observer import VectorStep

#: These info keys mark the end of an episode, so a paused env must not repeat them.
EPISODE_END_KEYS = frozenset({"episode", "terminal_observation", "final_obs", "final_observation", "final_info"})


class PausedEnvs:
    """Keeps the last observation and the last info of each env that is paused."""

    #: A row for every env. It is valid only while some env is paused, and only for the paused envs.
    obs: Observations

    def __init__(self, n_envs: int) -> None:
        self._n_envs = n_envs
        self._last_infos: dict[int, dict] = {}

    def store_observations(self, env_indices: np.ndarray, obs: Observations) -> None:
        if len(env_indices) == self._n_envs:
            self.obs = observations.apply(np.copy, obs)
        else:
            observations.put(self.obs, env_indices, obs)

    def store_info(self, env_index: int, info: dict) -> None:
        self._last_infos[env_index] = info

    def expand_step(self, step: VectorStep, reset_infos: Sequence[dict]) -> VectorStep:
        """Add the rows of the paused envs to a step of the active envs."""
        active_envs = step.active_envs

        def expand_rows(rows: np.ndarray, fill_value: int = 0) -> np.ndarray:
            all_rows = np.full((self._n_envs, *rows.shape[1:]), fill_value, rows.dtype)
            all_rows[active_envs] = rows
            return all_rows

        def expand_observations(obs: Observations) -> Observations:
            all_obs = observations.apply(np.copy, self.obs)
            observations.put(all_obs, active_envs, obs)
            return all_obs

        return VectorStep(
            obs=expand_observations(step.obs),
            starts=expand_rows(step.starts, True),
            masks=None if step.masks is None else expand_rows(step.masks, True),
            lstm_states=None
            if step.lstm_states is None
            else expand_rows(step.lstm_states.swapaxes(0, 2)).swapaxes(0, 2),
            actions=expand_rows(step.actions),
            env_actions=expand_rows(step.env_actions),
            new_obs=expand_observations(step.new_obs),
            rewards=expand_rows(step.rewards),
            dones=expand_rows(step.dones),
            infos=self._expand_infos(step, reset_infos),
            active_envs=active_envs,
        )

    def _expand_infos(self, step: VectorStep, reset_infos: Sequence[dict]) -> list[dict]:
        active_infos = dict(zip(step.active_envs.tolist(), step.infos, strict=True))
        infos = []
        for env_index in range(self._n_envs):
            if env_index in active_infos:
                infos.append(active_infos[env_index])
                continue
            if env_index not in self._last_infos:
                # The env has not ended an episode yet. Callbacks still expect the keys of a step's info.
                self._last_infos[env_index] = step.infos[0] | (reset_infos[env_index] or {})
            info = {key: value for key, value in self._last_infos[env_index].items() if key not in EPISODE_END_KEYS}
            info["TimeLimit.truncated"] = False
            infos.append(info)
        return infos
