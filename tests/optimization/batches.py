import numpy as np

from sb3_pg.data.batch import Batch


def create_batch(episode_rewards, terminated=False, observations=None, last_observations=None, gamma=1.0):
    """A batch of whole episodes, from a list of each one's rewards."""
    lengths = np.array([len(rewards) for rewards in episode_rewards])
    rewards = np.concatenate(episode_rewards).astype(np.float32)
    terminated = np.broadcast_to(terminated, len(lengths)).copy()
    observations = np.zeros((len(rewards), 1)) if observations is None else observations
    last_observations = np.zeros((len(lengths), 1)) if last_observations is None else last_observations
    return Batch(
        np.float32(observations),
        np.zeros((len(rewards), 1), np.float32),
        None,
        lengths,
        rewards=rewards,
        first_steps=np.zeros_like(lengths),
        terminated=terminated,
        truncated=~terminated,
        last_observations=np.float32(last_observations),
        gamma=gamma,
    )
