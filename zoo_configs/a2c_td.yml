# RL Zoo configs for sb3_pg.A2C. An entry lists only what differs from the constructor's defaults.

default: &default
  policy: MlpPolicy
  n_timesteps: 990000

atari:
  policy: CnnPolicy
  n_timesteps: 10000000
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 16
  n_steps: 5
  gamma: 0.99
  learning_rate: lin_0.0003
  vf_learning_rate: lin_0.0003

CartPole-v1:
  <<: *default
  n_timesteps: 98000

# Several envs make each update less noisy, and a run of known length can let its rates fall to 0.
InvertedDoublePendulum-v5: &planned
  <<: *default
  n_envs: 16
  gamma: 0.99
  learning_rate: lin_0.0003
  vf_learning_rate: lin_0.002
  ent_coef: 0
  policy_kwargs: {optimizer_class: torch.optim.Adam, log_std_init: -0.5}

Acrobot-v1:
  <<: *default
  n_timesteps: 495000

LunarLander-v3:
  <<: *planned
  gamma: 0.995
  learning_rate: lin_0.0007
  vf_learning_rate: lin_0.003
  ent_coef: 0.001

Pendulum-v1:
  <<: *planned
  gamma: 0.95
  policy_kwargs: {optimizer_class: torch.optim.Adam, activation_fn: torch.nn.ReLU}

Swimmer-v5:
  <<: *planned
  gamma: 0.999

Hopper-v5: &legged
  <<: *planned
  gamma: 0.9925
  n_steps: 8
  learning_rate: lin_0.0005
  vf_learning_rate: lin_0.003
  policy_kwargs: {optimizer_class: SOAP, log_std_init: -1}

Walker2d-v5:
  <<: *legged

HalfCheetah-v5:
  <<: *legged
  gamma: 0.97
