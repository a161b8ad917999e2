"""Every wrapper that the error message about a space suggests makes that env train."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import sb3_pg.wrappers
from sb3_pg import A2C

BOX = spaces.Box(0, 1, (2,))
DISCRETE = spaces.Discrete(2)


class MissionSpace(spaces.Space):
    def sample(self):
        return "go to the door"

    def contains(self, x):
        return isinstance(x, str)


class RandomEnv(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.sample_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.sample_observation(), 1.0, True, False, {}

    def sample_observation(self):
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            return {key: subspace.sample() for key, subspace in space.items()}
        return space.sample()


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=MissionSpace(), angle=DISCRETE), DISCRETE),
        (spaces.Dict(x=BOX, items=spaces.Sequence(DISCRETE)), DISCRETE),
        (spaces.Dict(x=BOX, name=spaces.Text(4)), DISCRETE),
        (spaces.Tuple([BOX, DISCRETE]), DISCRETE),
        (BOX, spaces.Box(0, 9, (1,), np.int64)),
    ],
)
def test_suggested_wrapper_works(observation_space, action_space):
    env = RandomEnv(observation_space, action_space)
    with pytest.raises(ValueError, match="Wrap the env") as error:
        A2C("MlpPolicy", env)
    wrapped_env = eval(str(error.value).split("env = ")[1], {"gymnasium": gymnasium, "sb3_pg": sb3_pg, "env": env})
    assert A2C("MlpPolicy", wrapped_env).learn(5).num_timesteps == 5


def test_space_without_suitable_wrapper_asks_for_custom_one():
    with pytest.raises(ValueError, match="ObservationWrapper"):
        A2C("MlpPolicy", RandomEnv(spaces.Sequence(DISCRETE), DISCRETE))


def test_only_integer_actions_require_finite_bounds():
    for space in (spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(np.float32([20, -np.inf]), np.float32([np.inf, -30]))):
        assert A2C("MlpPolicy", RandomEnv(BOX, space)).learn(5).num_timesteps == 5
    with pytest.raises(ValueError, match="finite bounds"):
        A2C("MlpPolicy", RandomEnv(BOX, spaces.Box(0, np.inf, (1,), np.int64)))
