"""Prints Rejax's steps per CPU second: PPO with one full-batch epoch, 64×64 tanh, without compilation."""

import os
import sys
import time

# On one core, no idle thread of XLA's uses CPU time.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import jax
from rejax import PPO

n_envs = int(sys.argv[1])
total_timesteps = 1_024_000
algorithm = PPO.create(
    env="CartPole-v1",
    agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    num_envs=n_envs,
    num_steps=500,
    num_epochs=1,
    num_minibatches=1,
    total_timesteps=total_timesteps,
    eval_freq=total_timesteps,
    skip_initial_evaluation=True,
).replace(eval_callback=lambda *_: ())
key = jax.random.PRNGKey(0)
train = jax.jit(algorithm.train).lower(key).compile()
start = time.process_time()
state, _ = jax.block_until_ready(train(key))
print(int(state.global_step) / (time.process_time() - start))
