# RL Zoo configs for sb3_pg.REINFORCEBaseline. An entry lists only what differs from the constructor's defaults.
# The last batch is always finished, so n_timesteps stops a batch short of a round number.

default: &default
  policy: MlpPolicy
  n_timesteps: 990000

atari:
  policy: CnnPolicy
  n_timesteps: 10000000
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 4
  n_episodes: 4
  gamma: 0.99
  learning_rate: lin_0.0005
  vf_learning_rate: 0.0005
  ent_coef: 0.01
  policy_kwargs: {optimizer_class: torch.optim.Adam}

CartPole-v1:
  <<: *default
  n_timesteps: 98000

Acrobot-v1:
  <<: *default
  n_timesteps: 495000

# This entry alone gives up Monte Carlo returns. In their noise, many seeds land and never switch the engines off.
LunarLander-v3:
  <<: *default
  gamma: 0.995
  gae_lambda: 0.95
  learning_rate: lin_0.01
  target_kl: lin_0.02
  ent_coef: lin_0.01

Swimmer-v5:
  <<: *default
  gamma: 0.9999
  n_episodes: 2
  learning_rate: lin_0.003
  target_kl: lin_0.02
  ent_coef: 0
  policy_kwargs: {optimizer_class: torch.optim.Adam, log_std_init: -0.5}

# Larger steps leave some seeds standing still.
Walker2d-v5:
  <<: *default
  gamma: 0.99
  n_steps: 400
  learning_rate: lin_0.003
  target_kl: lin_0.02
  vf_learning_rate: 0.001
  vf_steps: 20
  vf_memory: 8000
  ent_coef: 0
  policy_kwargs: {log_std_init: -0.9}

HalfCheetah-v5:
  <<: *default
  gamma: 0.97
  n_episodes: 2
  learning_rate: lin_0.005
  target_kl: lin_0.02
  vf_learning_rate: 0.001
  vf_steps: 20
  vf_memory: 15000
  ent_coef: 0
  policy_kwargs: {activation_fn: torch.nn.ReLU, log_std_init: -1}
