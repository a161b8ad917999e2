"""Two simulators with unscaled observations, actions and rewards. Importing this module registers them."""

import math
from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class Inventory(gym.Env):
    """A shop orders up to 200 units each week, which take two weeks to arrive. A good rule earns about 98,500."""

    UNIT_PRICE = 50
    UNIT_COST = 30
    STORAGE_COST = 2
    observation_space = Box(0, 20_000, (4,))
    action_space = Box(0, 200, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.on_hand = 200.0
        self.in_transit = deque([100.0] * 2)
        self.week_index = 0
        return self.get_observation(), {}

    def get_observation(self) -> np.ndarray:
        return np.array([self.on_hand, *self.in_transit, self.week_index], np.float32)

    def step(self, action: np.ndarray) -> tuple:
        quantity = action.item()
        self.in_transit.append(quantity)
        available = self.on_hand + self.in_transit.popleft()
        demand = max(0, self.np_random.normal(100, 30))
        self.on_hand = max(0, available - demand)
        self.week_index += 1
        revenue = self.UNIT_PRICE * (available - self.on_hand)
        profit = revenue - self.UNIT_COST * quantity - self.STORAGE_COST * self.on_hand
        return self.get_observation(), profit, False, False, {}


class Battery(gym.Env):
    """A battery trades power at a price that follows the time of day. A good policy earns about 2,350,000."""

    CAPACITY = 4000
    MAX_POWER = 1000
    EFFICIENCY = 0.9
    observation_space = Box(-1e4, 1e4, (3,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.stored_energy = 0.0
        self.hour_index = 0
        return self.sample_observation(), {}

    def sample_observation(self) -> np.ndarray:
        self.tariff = self.np_random.normal(300 + 150 * math.sin(2 * math.pi * self.hour_index / 24), 30)
        return np.array([self.stored_energy, self.tariff, self.hour_index % 24], np.float32)

    def step(self, action: np.ndarray) -> tuple:
        next_energy = min(self.CAPACITY, max(0, self.stored_energy + self.MAX_POWER * action.item()))
        sold_energy = self.stored_energy - next_energy
        income = self.tariff * sold_energy * (self.EFFICIENCY if sold_energy > 0 else 1)
        self.stored_energy = next_energy
        self.hour_index += 1
        return self.sample_observation(), income, False, False, {}


gym.register("Inventory-v0", Inventory, max_episode_steps=52)
gym.register("Battery-v0", Battery, max_episode_steps=96)
