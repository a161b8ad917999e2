"""Every workaround that depends on the internals of SB3, Gymnasium or the RL Zoo, each with its reason.

After upgrading one of these libraries, check this module against its source.
"""

import math
import multiprocessing
import pickle
import signal
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache
from typing import Any, TypeVar, cast

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    StackedObservations,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecExtractDictObs,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_pg.library_code import is_library_class

Instance = TypeVar("Instance")
SubprocessContainer = SubprocVecEnv | AsyncVectorEnv

# Wrapping and resetting


def wrap_env(env: Any, verbose: int, monitor_wrapper: bool) -> VecEnv:
    """Apply SB3's default wrappers. SB3 has no public function for this, and our algorithms override the method."""
    return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)


def set_reset_seeds(container: VecEnv, seeds: Sequence[int]) -> None:
    """Set each env's seed for the next reset. ``VecEnv.seed`` can only assign consecutive seeds."""
    container._seeds = [int(seed) for seed in seeds]


class _ForbidsEarlyResetMeta(type):
    def __instancecheck__(cls, wrapper: object) -> bool:
        return isinstance(wrapper, EpisodicLifeEnv) or not getattr(wrapper, "allow_early_resets", True)


class _ForbidsEarlyReset(metaclass=_ForbidsEarlyResetMeta):
    """A predicate in the form of a wrapper class."""


def has_wrapper_forbidding_early_reset(container: VecEnv) -> bool:
    """Whether any env has an ``EpisodicLifeEnv`` or a ``Monitor(allow_early_resets=False)``.

    ``env_is_wrapped`` is the only VecEnv call that visits every wrapper, in subprocesses too. It calls ``isinstance``.
    """
    return any(container.env_is_wrapped(_ForbidsEarlyReset) or ())  # type: ignore[arg-type]


class _MaskedResetOptions(dict):
    """Reset options whose ``reset_mask`` is visible to every vector wrapper, and to no single env."""

    def pop(self, key: str, *default: object) -> Any:
        return self[key] if key == "reset_mask" else super().pop(key, *default)

    def __copy__(self) -> "_MaskedResetOptions":
        return _MaskedResetOptions(self)

    def __deepcopy__(self, memo: dict) -> "_MaskedResetOptions":
        return _MaskedResetOptions(deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple:
        # AsyncVectorEnv pickles the options for its single envs.
        options = _remove_reset_mask(self)
        return (type(None), ()) if options is None else (dict, (options,))


class _ResetProxy:
    """Replaces a single env of a ``SyncVectorEnv`` during a masked reset."""

    def __init__(self, env: gym.Env) -> None:
        self._env = env

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self._env.reset(seed=seed, options=_remove_reset_mask(options or {}))


def _remove_reset_mask(options: dict) -> dict | None:
    return {key: value for key, value in options.items() if key != "reset_mask"} or None


def reset_masked_envs(env: VectorEnv, mask: Any, seeds: Any = None, options: dict | None = None) -> tuple:
    """Reset the envs that ``mask`` selects. They receive ``options``, or ``None`` if that is empty.

    Gymnasium pops ``reset_mask`` from the caller's dict and passes the remainder on. Single envs would receive ``{}``,
    and the vector ``RecordEpisodeStatistics``, which looks for the mask afterwards, would clear all its counters.
    """
    base = env.unwrapped
    options = (options or {}) | {"reset_mask": mask}
    if isinstance(base, AsyncVectorEnv):
        return env.reset(seed=seeds, options=_MaskedResetOptions(options))
    if not isinstance(base, SyncVectorEnv):
        return env.reset(options=options)
    single_envs = base.envs
    base.envs = [_ResetProxy(single_env) for single_env in single_envs]  # type: ignore[misc]
    try:
        return env.reset(seed=seeds, options=_MaskedResetOptions(options))
    finally:
        base.envs = single_envs


# Step counters


def get_step_counter_name(wrapper: gym.Env) -> str | None:
    """The attribute in which a ``TimeLimit`` or a ``Monitor`` counts steps. ``TimeLimit`` has no public one."""
    if isinstance(wrapper, get_original_time_limit_class()):
        return "_elapsed_steps"
    return "total_steps" if isinstance(wrapper, Monitor) else None


@cache
def get_original_time_limit_class() -> type:
    """Gymnasium's ``TimeLimit``. Importing the Zoo rebinds that name to a subclass, so pickle cannot find it."""
    return next(cls for cls in gym.wrappers.TimeLimit.__mro__ if cls.__module__.partition(".")[0] == "gymnasium")


# Stepping a subset of the envs

STEP_METHODS = ("step", "step_async", "step_wait")
#: The methods that a fast path replaces besides ``STEP_METHODS``. It applies only if they are unmodified.
DUMMY_VEC_ENV_METHODS = ("_save_obs", "_obs_from_buf")
VEC_NORMALIZE_METHODS = ("normalize_obs", "_normalize_obs", "normalize_reward", "_update_reward")
#: The wrappers that ``step_wrapper_proxy`` supports, and their attributes that hold a row for each env.
PER_ENV_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    VecCheckNan: (),
    VecExtractDictObs: (),
    VecFrameStack: (),  # Its rows are in its StackedObservations.
    VecMonitor: ("episode_returns", "episode_lengths"),
    VecNormalize: ("returns",),
    VecTransposeImage: (),
}


def _create_proxy(original: Instance) -> Instance:
    """A shallow copy. ``copy.copy`` would use ``VecNormalize.__getstate__``, which drops attributes."""
    proxy = object.__new__(type(original))
    vars(proxy).update(vars(original))
    return proxy


def step_subprocess_subset(container: SubprocVecEnv, actions: np.ndarray, env_indices: np.ndarray) -> tuple:
    """Step only these envs. SB3 always steps all, so its ``step`` runs on a proxy that has only their pipes."""
    proxy = _create_proxy(container)
    proxy.remotes = tuple(container.remotes[index] for index in env_indices)
    result = proxy.step(actions)
    container.reset_infos = list(container.reset_infos)
    for index, info in zip(env_indices, proxy.reset_infos, strict=True):
        container.reset_infos[index] = info
    return result


def step_wrapper_proxy(wrapper: VecEnv, inner_env: object, actions: np.ndarray, env_indices: np.ndarray | None) -> Any:
    """Run ``wrapper``'s unmodified ``step`` on top of ``inner_env``, for all envs or only for ``env_indices``.

    SB3's wrappers always step all envs, so the step runs on a proxy that holds only the state of ``env_indices``.
    """
    state = vars(wrapper)
    proxy = _create_proxy(wrapper)
    proxy_state = vars(proxy)
    proxy_state["venv"] = inner_env
    per_env_names = () if env_indices is None else PER_ENV_ATTRIBUTES[type(wrapper)]
    for name in per_env_names:
        proxy_state[name] = state[name][env_indices]
    if env_indices is not None and isinstance(wrapper, VecFrameStack):
        proxy_state["stacked_obs"] = _take_frames(wrapper.stacked_obs, env_indices)

    result = proxy.step(actions)

    del proxy_state["venv"]
    for name in per_env_names:
        state[name][env_indices] = proxy_state.pop(name)
    if env_indices is not None and isinstance(wrapper, VecFrameStack):
        _put_frames(wrapper.stacked_obs, env_indices, proxy_state.pop("stacked_obs"))
    if isinstance(wrapper, VecNormalize):
        set_original_step(wrapper, env_indices, proxy_state.pop("old_obs"), proxy_state.pop("old_reward"))
    state.update(proxy_state)
    return result


def _take_frames(stack: StackedObservations, env_indices: np.ndarray) -> StackedObservations:
    proxy = _create_proxy(stack)
    if isinstance(stack.observation_space, spaces.Dict):
        substacks = stack.sub_stacked_observations
        proxy.sub_stacked_observations = {key: _take_frames(substacks[key], env_indices) for key in substacks}
    else:
        proxy.stacked_obs = stack.stacked_obs[env_indices]
    return proxy


def _put_frames(stack: StackedObservations, env_indices: np.ndarray, proxy: StackedObservations) -> None:
    if isinstance(stack.observation_space, spaces.Dict):
        for key, substack in stack.sub_stacked_observations.items():
            _put_frames(substack, env_indices, proxy.sub_stacked_observations[key])
    else:
        stack.stacked_obs[env_indices] = proxy.stacked_obs


def set_original_step(normalizer: VecNormalize, env_indices: np.ndarray | None, obs: Any, rewards: np.ndarray) -> None:
    """Set what ``get_original_obs`` and ``get_original_reward`` return. Paused envs keep their rows."""
    if env_indices is None:
        normalizer.old_obs = obs
        normalizer.old_reward = rewards
        return
    if len(normalizer.old_reward) != normalizer.num_envs:
        normalizer.old_reward = np.zeros(normalizer.num_envs, np.float32)
    normalizer.old_reward[env_indices] = rewards
    if isinstance(obs, dict):
        for key, array in obs.items():
            normalizer.old_obs[key][env_indices] = array
    else:
        normalizer.old_obs[env_indices] = obs  # type: ignore[index]


def promote_frame_stack(stack: StackedObservations, space: spaces.Space) -> None:
    """Widen ``stack``'s buffers to hold the dtypes of ``space``.

    ``VecFrameStack`` allocates them with the declared dtype, which truncates ``VecNormalize``'s output to integers.
    """
    if isinstance(space, spaces.Dict):
        for key, substack in stack.sub_stacked_observations.items():
            promote_frame_stack(substack, space[key])
    elif np.dtype(space.dtype).kind == "f":
        stack.stacked_obs = stack.stacked_obs.astype(space.dtype, copy=False)


# Copying VecEnv wrappers

#: The attributes of a ``VecNormalize`` that hold its running statistics.
STATISTICS_ATTRIBUTES = ("obs_rms", "ret_rms")
_INNER_ENV_ATTRIBUTES = ("venv", "class_attributes", "num_envs", "reset_infos", "_seeds", "_options")
_VEC_NORMALIZE_STATE_ATTRIBUTES = (*STATISTICS_ATTRIBUTES, "training", "returns", "old_obs", "old_reward")


def is_custom_wrapper(layer: VecEnv) -> bool:
    return isinstance(layer, VecEnvWrapper) and not is_library_class(type(layer))


def get_wrapper_attributes(wrapper: VecEnv) -> dict[str, object]:
    """The attributes that do not derive from the inner VecEnv, nor from ``VecNormalize``'s statistics."""
    excluded = _INNER_ENV_ATTRIBUTES + (_VEC_NORMALIZE_STATE_ATTRIBUTES if isinstance(wrapper, VecNormalize) else ())
    return {name: value for name, value in vars(wrapper).items() if name not in excluded}


def clone_wrapper(cls: type[VecEnvWrapper], attributes: dict[str, object], inner_env: VecEnv) -> VecEnv:
    """Rebuild a wrapper from ``get_wrapper_attributes``. SB3 does not record a wrapper's constructor arguments."""
    wrapper = cls.__new__(cls)
    VecEnvWrapper.__init__(wrapper, inner_env)
    vars(wrapper).update(attributes)
    if isinstance(wrapper, VecNormalize):
        wrapper.training = False
        wrapper.returns = np.zeros(inner_env.num_envs)
    return wrapper


def get_channels_order(stack: StackedObservations) -> Any:
    """The ``channels_order`` argument of a ``VecFrameStack``, which it does not store."""
    if isinstance(stack.observation_space, spaces.Dict):
        return {key: get_channels_order(substack) for key, substack in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"


# Monitors. SB3 has no way to switch one off, or to give it episodes that ran elsewhere.

_MONITOR_STATISTICS = ("episode_returns", "episode_lengths", "episode_times")
_SAVED_STATE_ATTRIBUTE = "sb3_pg_saved_state"


def _get_suppressed_state(monitor: object, keep_statistics: bool) -> dict[str, object]:
    """The attributes of a monitor that writes no file and allows a reset at any time."""
    state: dict[str, object] = {"results_writer": None}
    if isinstance(monitor, Monitor):
        state["allow_early_resets"] = True
        if not keep_statistics:
            state |= {name: [] for name in _MONITOR_STATISTICS}
    return state


def suppress_monitor(monitor: object, keep_statistics: bool) -> None:
    """Exclude episodes from ``monitor``'s file until ``restore_monitor``, and optionally from its statistics."""
    state = _get_suppressed_state(monitor, keep_statistics)
    # Stored on the monitor, since that may be in a subprocess.
    setattr(monitor, _SAVED_STATE_ATTRIBUTE, {name: getattr(monitor, name) for name in state})
    for name, value in state.items():
        setattr(monitor, name, value)


def restore_monitor(monitor: object) -> None:
    for name, value in (getattr(monitor, _SAVED_STATE_ATTRIBUTE, None) or {}).items():
        setattr(monitor, name, value)
    setattr(monitor, _SAVED_STATE_ATTRIBUTE, None)
    if isinstance(monitor, Monitor) and not monitor.allow_early_resets:
        monitor.needs_reset = True  # It may be in mid-episode, where it would reject the next reset.


def get_monitor_copy_state(monitor: Monitor) -> dict[str, object]:
    """The attributes for a permanently suppressed copy of ``monitor``. An open file cannot be pickled."""
    return vars(monitor) | _get_suppressed_state(monitor, keep_statistics=False) | {_SAVED_STATE_ATTRIBUTE: None}


def write_monitor_rows(monitor: Any, records: Sequence[Mapping[str, object]]) -> None:
    """Append episode records to ``monitor``'s file, if it has one. Keys that are not its columns are omitted."""
    writer = monitor.results_writer
    if writer is None:
        return
    elapsed_seconds = round(time.time() - monitor.t_start, 6)
    for record in records:
        row = {column: record[column] for column in writer.logger.fieldnames if column in record}
        writer.write_row(row | {"t": elapsed_seconds})


def promote_vec_monitor_returns(monitor: VecMonitor) -> None:
    """Make ``monitor`` sum rewards in float64 until its next reset. Its float32 sums drift in long episodes."""
    monitor.episode_returns = monitor.episode_returns.astype(np.float64, copy=False)


# Running code in env subprocesses. Their protocol can only read an attribute or call a method by name, so the name is
# sent as an object that runs a function when it is unpickled. The functions are nested, so that cloudpickle sends them
# by value and the subprocess does not have to import this package.

_POLL_INTERVAL_SECONDS = 0.05


class _EvaluatedOnUnpickle:
    """Unpickles as ``function(*args)``."""

    def __init__(self, function: object, *args: object) -> None:
        self._function = function
        self._args = args

    def __call__(self) -> None:
        raise TypeError("pickle requires a callable here, but only the unpickled function is called.")

    def __reduce__(self) -> tuple:
        return self._function, self._args


def _send_by_value(function: Callable) -> _EvaluatedOnUnpickle:
    """Pipes use the standard pickle, which sends a function by its name."""
    return _EvaluatedOnUnpickle(pickle.loads, cloudpickle.dumps(function))


@cache
def _get_apply_method_name() -> str:
    """Unpickles as the name of a ``gym.Env`` method that applies a pickled function to the env."""

    def apply(env: gym.Env, pickled_function: bytes, process_name: str | None) -> object:
        if process_name not in (None, multiprocessing.current_process().name):
            return None
        try:
            return pickle.loads(pickled_function)(env)
        except Exception as error:  # Raising it would terminate the subprocess.
            return RuntimeError(str(error))

    def install_method() -> str:
        if not hasattr(gym.Env, "sb3_pg_apply"):
            gym.Env.sb3_pg_apply = apply  # type: ignore[attr-defined]
        return "sb3_pg_apply"

    return cast(str, _EvaluatedOnUnpickle(_send_by_value(install_method)))


def apply_in_subprocess(container: SubprocessContainer, env_index: int, pickled_function: bytes) -> Any:
    """Return ``function(env)`` for one env of ``container``, evaluated in that env's subprocess."""
    method_name = _get_apply_method_name()
    if isinstance(container, AsyncVectorEnv):  # It calls every env, so the process name selects one.
        result = container.call(method_name, pickled_function, container.processes[env_index].name)[env_index]
    else:
        result = container.env_method(method_name, pickled_function, None, indices=env_index)[0]
    if isinstance(result, RuntimeError):
        raise result
    return result


@cache
def get_monitor_return_reader() -> Callable[[gym.Env], list[float]]:
    """A function for ``apply_in_subprocess`` that gives the env's last unrounded return, in a list that may be empty.

    ``Monitor`` rounds the return in ``info``, and its methods would send the returns of all episodes so far.
    """

    def read_last_return(env: gym.Env) -> list[float]:
        while isinstance(env, gym.Wrapper) and not isinstance(env, Monitor):
            env = env.env
        return env.episode_returns[-1:] if isinstance(env, Monitor) else []

    return read_last_return


@contextmanager
def ignore_sigint_in_workers(container: SubprocessContainer, timeout_seconds: float) -> Iterator[None]:
    """Make ``container``'s subprocesses ignore SIGINT. SB3's and Gymnasium's exit on ``KeyboardInterrupt``.

    If a reply may be outstanding on exit, a busy subprocess gets ``timeout_seconds`` to finish.
    """
    scope_id = uuid.uuid4().hex
    is_idle = False
    try:
        _set_sigint_handlers(container, scope_id, ignore=True, timeout_seconds=math.inf)
        yield
        is_idle = not _is_waiting(container)
    finally:
        _set_sigint_handlers(
            container, scope_id, ignore=False, timeout_seconds=math.inf if is_idle else timeout_seconds
        )


def _is_waiting(container: SubprocessContainer) -> bool:
    return container.waiting if isinstance(container, SubprocVecEnv) else container._state is not AsyncState.DEFAULT


def _set_sigint_handlers(container: SubprocessContainer, scope_id: str, ignore: bool, timeout_seconds: float) -> None:
    """Use the pipes directly: the containers' methods hang or raise after a failed call, and return stale replies."""
    token = f"{scope_id}-{ignore}"

    def set_handler() -> str:
        saved_handlers = vars(multiprocessing.current_process()).setdefault("sb3_pg_sigint_handlers", {})
        if ignore:
            saved_handlers[scope_id] = signal.signal(signal.SIGINT, signal.SIG_IGN)
        elif scope_id in saved_handlers:
            handler = saved_handlers.pop(scope_id)  # None if it was not installed from Python.
            signal.signal(signal.SIGINT, signal.default_int_handler if handler is None else handler)
        gym.Env.sb3_pg_token = token  # type: ignore[attr-defined]
        return "sb3_pg_token"

    attribute_name = _EvaluatedOnUnpickle(_send_by_value(set_handler))
    request: tuple
    pipes: Sequence[Any]
    if isinstance(container, SubprocVecEnv):
        request = ("get_attr", attribute_name)
        pipes = container.remotes
    else:
        request = ("_call", (attribute_name, (), {}))
        pipes = container.parent_pipes

    receivers = []
    for pipe, process in zip(pipes, container.processes, strict=True):
        if pipe is not None and process.is_alive():
            with suppress(OSError):
                pipe.send(request)
                receivers.append((pipe, process))
    deadline = time.monotonic() + timeout_seconds
    for pipe, process in receivers:
        _discard_replies_until(token, pipe, process, deadline)
    # Otherwise ``close`` would wait for the replies that were discarded.
    if isinstance(container, SubprocVecEnv):
        container.waiting = False
    else:
        container._state = AsyncState.DEFAULT


def _discard_replies_until(token: str, pipe: Any, process: Any, deadline: float) -> None:
    """Read ``pipe`` until the reply ``token`` arrives, the deadline passes or ``process`` ends."""
    with suppress(Exception):
        while process.is_alive():
            if pipe.poll(_POLL_INTERVAL_SECONDS):
                reply = pipe.recv()
                value = reply[0] if isinstance(reply, tuple) else reply  # Gymnasium appends a success flag.
                if isinstance(value, str) and value == token:
                    return
            elif time.monotonic() > deadline:
                return


# Models and policies


def get_update_count(model: BaseAlgorithm) -> int:
    """SB3 has no public attribute that says whether a model has been trained."""
    return model._n_updates


class _IntegerFeaturesDim:
    def make_features_extractor(self) -> Any:
        extractor = super().make_features_extractor()  # type: ignore[misc]
        extractor._features_dim = int(extractor.features_dim)
        return extractor


def create_recurrent_policy(policy_class: type, *args: object, **kwargs: object) -> Any:
    """``policy_class(...)``. SB3 sizes a MultiDiscrete observation with a NumPy integer, which ``nn.LSTM`` rejects."""
    policy = type(policy_class.__name__, (_IntegerFeaturesDim, policy_class), {})(*args, **kwargs)
    policy.__class__ = policy_class
    return policy


def get_policy_kwargs(policy: Any) -> dict[str, object]:
    """The ``policy_kwargs`` that create a network like ``policy``."""
    model_arguments = {"observation_space", "action_space", "lr_schedule", "use_sde"}
    return {key: value for key, value in get_constructor_parameters(policy).items() if key not in model_arguments}


def get_distribution_from_latent(policy: Any, latent: Any) -> Any:
    """A recurrent policy's public methods rerun its LSTM, step by step."""
    return policy._get_action_dist_from_latent(latent)


def predict_tensors(policy: Any, *args: object, **kwargs: object) -> Any:
    """The part of ``policy.predict`` that runs in torch, and that a subclass overrides."""
    return policy._predict(*args, **kwargs)


def get_constructor_parameters(policy: Any) -> dict[str, Any]:
    """The arguments that ``policy.save`` stores."""
    return policy._get_constructor_parameters()


def set_up_model(model: BaseAlgorithm) -> None:
    """Create the policy of a model that has spaces but no env, as ``load`` does."""
    model._setup_model()
