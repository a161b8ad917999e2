"""Spaces and probes for the tests of scaling and of warm starts."""

import numpy as np
import torch
from gymnasium import spaces

BADLY_SCALED_SPACE = spaces.Box(np.float32([1000, -0.001, -5]), np.float32([3000, 0.001, 5]))
WIDE_ACTION_SPACE = spaces.Box(np.float32([100, -0.01]), np.float32([500, 0.03]))


def predict_actions(agent, obs):
    return agent.predict(obs, deterministic=True)[0]


@torch.no_grad()
def extract_features(model, obs):
    return model.policy.extract_features(model.policy.obs_to_tensor(obs)[0]).numpy()
