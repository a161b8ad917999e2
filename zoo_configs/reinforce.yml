# RL Zoo configs for sb3_pg.REINFORCE. An entry lists only what differs from the constructor's defaults.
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
  learning_rate: lin_0.0003
  ent_coef: 0.01

CartPole-v1:
  <<: *default
  n_timesteps: 98000

Acrobot-v1:
  <<: *default
  n_timesteps: 495000

# A run of known length can start faster, and let its steps fall to 0.
Pendulum-v1: &planned
  <<: *default
  gamma: 0.9
  n_episodes: 4
  learning_rate: lin_0.003
  target_kl: lin_0.01
  ent_coef: 0
  policy_kwargs: {activation_fn: torch.nn.ReLU}

InvertedDoublePendulum-v5:
  <<: *planned
  gamma: 0.99
  n_episodes: 8
  policy_kwargs: {activation_fn: torch.nn.ReLU, optimizer_class: SOAP, log_std_init: -1}

Hopper-v5:
  <<: *planned
  gamma: 0.995
  n_episodes: 8
  policy_kwargs: {log_std_init: -0.5}

Swimmer-v5:
  <<: *planned
  gamma: 0.998
  n_episodes: 1
  policy_kwargs: {optimizer_class: SOAP, log_std_init: -1}

HalfCheetah-v5:
  <<: *planned
  gamma: 0.95
  n_episodes: 2
  learning_rate: lin_0.002
  policy_kwargs: {activation_fn: torch.nn.ReLU, log_std_init: -1}
