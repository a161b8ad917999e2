"""Skips the calls in which the built-in evaluation, checkpoint and progress callbacks would only count.

Each such call costs as much as a step of a simple env.
"""

import sys

from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback


def count_calls_until_due(callback: BaseCallback, env_count: int) -> int:
    """How many calls from now an unmodified ``callback`` next has work to do. It is 1 for an unknown class."""
    if type(callback) is callbacks.CallbackList:
        return min((count_calls_until_due(each, env_count) for each in callback.callbacks), default=sys.maxsize)
    if type(callback) is callbacks.ConvertCallback and callback.callback is None:
        return sys.maxsize
    if isinstance(callback, callbacks.EvalCallback):
        return callback.eval_freq - callback.n_calls % callback.eval_freq if callback.eval_freq > 0 else sys.maxsize
    if isinstance(callback, callbacks.CheckpointCallback):
        return callback.save_freq - callback.n_calls % callback.save_freq if callback.save_freq > 0 else 1
    if isinstance(callback, callbacks.ProgressBarCallback):
        # tqdm's own estimate of the steps between two redraws. A disabled bar has none.
        return max(int(getattr(getattr(callback, "pbar", None), "miniters", 0)) // env_count, 1)
    next_timestep = getattr(callback, "next_report_timestep", 0)  # The command line's ``ProgressCallback`` has it.
    return max(int(next_timestep - callback.model.num_timesteps) // env_count, 1)


def skip_calls(callback: BaseCallback, call_count: int, env_count: int) -> None:
    """Leave ``callback`` as ``call_count`` calls would, in none of which it is due."""
    callback.n_calls += call_count
    callback.num_timesteps = callback.model.num_timesteps
    if type(callback) is callbacks.CallbackList:
        for each in callback.callbacks:
            skip_calls(each, call_count, env_count)
    elif type(callback) is callbacks.ProgressBarCallback:
        callback.pbar.update(call_count * env_count)
