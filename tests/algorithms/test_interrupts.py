"""After Ctrl-C at any moment, the model's whole state is that of one committed batch, and ``learn`` works again."""

import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_pg import A2C, REINFORCE, REINFORCEBaseline
from tests.envs import ScriptedEnv
from tests.helpers import get_training_state
from tests.policy_cases import EPISODES

POLICY_KWARGS = {"net_arch": [4], "ortho_init": False}
INTERRUPT_COUNT = 30


@pytest.fixture(autouse=True)
def install_default_handler():
    """A process that a shell starts in the background ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def learn_until_interrupt(model, step_count, event_index):
    """Raise SIGINT at the given call or return, counted from the first rollout. Returns the count if it is lower."""

    def count_event(frame, *_):
        nonlocal event_count
        if event_count or frame.f_code.co_name == "collect_rollouts":
            event_count += 1
        if event_count == event_index:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    event_count = 0
    sys.setprofile(count_event)
    try:
        model.learn(step_count, reset_num_timesteps=False)
    finally:
        sys.setprofile(None)
    return event_count


def get_comparable_state(model):
    """The training state without wall-clock times and object identities, which differ between two runs."""
    for info in model.ep_info_buffer:
        info["t"] = 0
    state = get_training_state(model)
    state["observation_statistics"].pop("weights_checksum")  # It is recorded when ``learn`` ends.
    return state | {"critic_buffer": None}


def record_committed_states(model, step_count):
    def train_and_record():
        type(model).train(model)
        states.append(get_comparable_state(model))

    states = [get_comparable_state(model)]
    model.train = train_and_record
    model.learn(step_count, reset_num_timesteps=False)
    return states


@pytest.mark.parametrize("algorithm", [REINFORCEBaseline, A2C])
def test_interrupt_leaves_state_of_one_batch(algorithm, backend):
    def create_model():
        arguments = {"n_steps": 3, "policy_kwargs": POLICY_KWARGS, "backend": backend, "seed": 0}
        return algorithm("MlpPolicy", ScriptedEnv(EPISODES), **arguments).learn(3)

    handler = signal.getsignal(signal.SIGINT)
    states = record_committed_states(create_model(), 6)
    event_count = learn_until_interrupt(create_model(), 6, None)
    state_indices = set()
    cleanup_indices = range(event_count - 100, event_count, 20)
    for event_index in [*np.linspace(10, event_count - 100, INTERRUPT_COUNT, dtype=int), *cleanup_indices]:
        model = create_model()
        with pytest.raises(KeyboardInterrupt):
            learn_until_interrupt(model, 6, event_index)
        state = get_comparable_state(model)
        assert state in states, event_index
        state_indices.add(states.index(state))
        assert signal.getsignal(signal.SIGINT) == handler
        assert torch.is_grad_enabled()
    assert len(state_indices) > 1
    step_count = model.num_timesteps
    assert model.learn(3, reset_num_timesteps=False).num_timesteps > step_count


@pytest.mark.parametrize("algorithm", [REINFORCE, A2C])  # REINFORCEBaseline collects as REINFORCE does.
@pytest.mark.filterwarnings("ignore:.*fork")
def test_learn_resumes_on_subproc_vec_env(algorithm):
    env = SubprocVecEnv([partial(ScriptedEnv, [([1, 2, 3], "terminated")])] * 2, "fork")
    model = algorithm("MlpPolicy", env, n_steps=3, policy_kwargs=POLICY_KWARGS).learn(6)
    event_count = learn_until_interrupt(model, 12, None)
    for event_index in np.linspace(10, event_count, INTERRUPT_COUNT // 2, dtype=int):
        with pytest.raises(KeyboardInterrupt):
            learn_until_interrupt(model, 1000, event_index)
        model.learn(6, reset_num_timesteps=False)
        assert sorted(model.rollout_buffer.rewards.ravel()) == [1, 1, 2, 2, 3, 3]
    env.close()
