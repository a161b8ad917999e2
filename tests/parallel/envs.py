"""Envs that fail on a worker."""

import os
import signal

import gymnasium as gym


class KillWorkerOnce(gym.Wrapper):
    """Kills the first worker process in which it takes a 30th step, and creates the file ``marker_path``."""

    def __init__(self, marker_path):
        super().__init__(gym.make("CartPole-v1"))
        self.marker_path = marker_path
        self.parent_pid = os.getpid()
        self.step_count = 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == 30 and os.getpid() != self.parent_pid and not self.marker_path.exists():
            self.marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.env.step(action)


class RaiseOnStep(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        raise KeyError("simulator failure")
