"""Detects external steps: steps and resets of the training envs by other code, such as an evaluation."""

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_pg import sb3_internals
from sb3_pg.vec_env.gym_vec_env import GymVecEnv
from sb3_pg.vec_env.single_envs import get_env_chain

#: How many of our steps ``_DummyDetector`` observes at most to identify an env's step counter.
MAX_COUNTER_SEARCH_STEPS = 8


class ExternalStepDetector:
    """For a VecEnv that replaces its ``reset_infos`` at every step and reset, as ``SubprocVecEnv`` does."""

    def __init__(self, container: VecEnv) -> None:
        self._container = container
        self.record_state()

    def record_state(self) -> None:
        """Call it after each step or reset of our own."""
        self._reset_infos = getattr(self._container, "reset_infos", None)

    def has_state_changed(self) -> bool:
        return getattr(self._container, "reset_infos", None) is not self._reset_infos


class _GymDetector(ExternalStepDetector):
    _container: GymVecEnv

    def record_state(self) -> None:
        self._call_count = self._container.call_counter.count

    def has_state_changed(self) -> bool:
        return self._container.call_counter.count != self._call_count


class _DummyDetector(ExternalStepDetector):
    """A ``DummyVecEnv`` replaces its ``actions`` at every step, and each reset info at every reset.

    ``EvalCallback(env)`` bypasses the container if the model was given the same ``env``. That shows in the first env's
    step counter: that of its ``TimeLimit``, or else an integer attribute that our step increments, or else that of its
    ``Monitor``. The ``Monitor`` comes last because it is usually the model's, which other code does not step.
    """

    _container: DummyVecEnv

    def __init__(self, container: DummyVecEnv) -> None:
        self._reset_info: dict | None = None
        self._layers = get_env_chain(container.envs[0])
        self._counter_owner: object = container
        self._counter_name = "num_envs"  # A constant, for an env with no counter.
        self._integer_attributes: dict[tuple[int, str], int] = {}
        self._remaining_search_steps = MAX_COUNTER_SEARCH_STEPS
        self._select_wrapper_counter()
        super().__init__(container)

    def record_state(self) -> None:
        container = self._container
        was_reset = container.reset_infos[0] is not self._reset_info
        if self._remaining_search_steps:
            self._search_env_counter(was_reset)
        if was_reset:
            # A copy, because an env may return the same dict from every reset.
            self._reset_info = dict(container.reset_infos[0] or {})
            container.reset_infos[0] = self._reset_info
        self._actions = getattr(container, "actions", None)
        self._step_count = getattr(self._counter_owner, self._counter_name, None)

    def has_state_changed(self) -> bool:
        container = self._container
        return (
            getattr(container, "actions", None) is not self._actions
            or container.reset_infos[0] is not self._reset_info
            or getattr(self._counter_owner, self._counter_name, None) is not self._step_count
        )

    def _select_wrapper_counter(self) -> None:
        """Select the innermost ``TimeLimit``, which ends the search, or else the innermost ``Monitor``."""
        for layer in sorted(self._layers, key=lambda layer: isinstance(layer, Monitor)):
            name = sb3_internals.get_step_counter_name(layer)
            if name is not None:
                self._counter_owner = layer
                self._counter_name = name
                if not isinstance(layer, Monitor):
                    self._remaining_search_steps = 0
                return

    def _search_env_counter(self, was_reset: bool) -> None:
        """Select the innermost integer attribute that our last step incremented by 1, if there is one."""
        previous_values = self._integer_attributes
        self._integer_attributes = _get_integer_attributes(self._layers)
        self._remaining_search_steps -= 1
        if was_reset:
            return
        for (depth, name), value in self._integer_attributes.items():
            if previous_values.get((depth, name)) == value - 1:
                self._counter_owner = self._layers[depth]
                self._counter_name = name
                self._remaining_search_steps = 0
                return


def _get_integer_attributes(layers: list[gym.Env]) -> dict[tuple[int, str], int]:
    """Their values by the layer's depth and the attribute's name."""
    return {
        (depth, name): value
        for depth, layer in enumerate(layers)
        for name, value in vars(layer).items()
        if type(value) is int
    }


def create_external_step_detector(container: VecEnv) -> ExternalStepDetector:
    if isinstance(container, DummyVecEnv):
        return _DummyDetector(container)
    if isinstance(container, GymVecEnv):
        return _GymDetector(container)
    return ExternalStepDetector(container)
