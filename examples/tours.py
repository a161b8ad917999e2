"""Learn short travelling-salesman tours with groups, and compare them with the exact optimum. See docs/tours.md."""

import argparse
import time
from itertools import combinations
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import sb3_pg

N_CITIES = 10
#: An observation has a row for each city: x, y, whether it is unvisited, and whether it is the current city.
X, Y, UNVISITED, CURRENT = range(4)


def compute_tour_length(cities):
    """The length of the closed path through ``cities``, in their order."""
    return np.linalg.norm(cities - np.roll(cities, 1, axis=-2), axis=-1).sum(axis=-1)


class TourEnv(gym.Env):
    """Start at city 0 and choose the next city. The only reward, at the end, is minus the length of the tour."""

    def __init__(self, n_cities=N_CITIES):
        self.observation_space = gym.spaces.Box(0, 1, (n_cities, 4))
        self.action_space = gym.spaces.Discrete(n_cities)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # Groups rely on this: the seed alone decides the instance.
        self.table = np.zeros(self.observation_space.shape, np.float32)
        self.table[:, :UNVISITED] = self.np_random.random((len(self.table), 2))
        self.table[1:, UNVISITED] = 1
        self.table[0, CURRENT] = 1
        self.tour = [0]
        return self.table.copy(), {}

    def action_masks(self):
        return self.table[:, UNVISITED] == 1

    def step(self, city):
        self.table[city, UNVISITED] = 0
        self.table[self.tour[-1], CURRENT] = 0
        self.table[city, CURRENT] = 1
        self.tour.append(int(city))
        terminated = len(self.tour) == len(self.table)
        reward = -float(compute_tour_length(self.table[self.tour, :UNVISITED])) if terminated else 0.0
        return self.table.copy(), reward, terminated, False, {}


class Attention(nn.Module):
    """A transformer layer with one head, in which every city attends to the unvisited cities."""

    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, cities, is_unvisited):
        queries, keys, values = self.project(cities).chunk(3, dim=2)
        attention_logits = (queries @ keys.transpose(1, 2) / keys.shape[2] ** 0.5).masked_fill(
            ~is_unvisited[:, None], -1e9
        )
        cities = cities + attention_logits.softmax(dim=2) @ values
        return cities + self.feed_forward(cities)


class CityScores(BaseFeaturesExtractor):
    """One score for each city. All cities go through the same weights, so their order does not matter."""

    def __init__(self, observation_space, width=32, n_layers=2):
        super().__init__(observation_space, features_dim=observation_space.shape[0])
        self.embed = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width))
        self.layers = nn.ModuleList(Attention(width) for _ in range(n_layers))
        self.score = nn.Linear(width, 1)

    def forward(self, table):
        positions = table[..., :UNVISITED]
        current = (positions * table[..., CURRENT, None]).sum(1, keepdim=True)
        start = positions[:, :1]
        offsets = 3 * torch.stack([positions - current, positions - start], dim=2)  # Scaled to a magnitude of about 1.
        cities = self.embed(torch.cat([offsets.flatten(2), offsets.norm(dim=3)], dim=2))
        for layer in self.layers:
            cities = layer(cities, table[..., UNVISITED] == 1)
        return self.score(cities).squeeze(2)


class TourPolicy(MaskableActorCriticPolicy):
    """The cities' scores are the logits."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, features_extractor_class=CityScores, net_arch=[], ortho_init=False, **kwargs)
        self.action_net = nn.Identity()


def create_model(baseline="leave_one_out", group_size=8, seed=0):
    return sb3_pg.REINFORCEBaseline(
        TourPolicy,
        make_vec_env(TourEnv, n_envs=128),  # An env for each episode of a batch, so that one pass serves them all.
        learning_rate=sb3_pg.LinearDecay(5e-3),
        baseline=baseline,
        group_size=group_size,
        n_episodes=128,
        gamma=1.0,
        ent_coef=sb3_pg.LinearDecay(0.1),
        normalize_advantage="scale",
        max_grad_norm=10.0,
        target_kl=None,
        scale_observations=False,  # The policy reads the table's flags as they are.
        policy_kwargs={"optimizer_class": sb3_pg.SOAP, "optimizer_kwargs": {"betas": (0.9, 0.99)}},
        seed=seed,
    )


def compute_greedy_tours(model, n_instances):
    """The cities of unseen instances, in the order in which the deterministic policy visits them."""
    envs = [TourEnv() for _ in range(n_instances)]
    tables = [env.reset(seed=2**32 + index)[0] for index, env in enumerate(envs)]  # Training's seeds are smaller.
    for _ in range(N_CITIES - 1):
        masks = np.array([env.action_masks() for env in envs])
        choices, _ = model.predict(np.array(tables), deterministic=True, action_masks=masks)
        tables = [env.step(city)[0] for env, city in zip(envs, choices, strict=True)]
    return np.array([env.table[env.tour, :UNVISITED] for env in envs], np.float64)


def compute_optimal_lengths(instances):
    """The exact optimum of each instance, by Held and Karp's dynamic programme."""
    distance = np.linalg.norm(instances[:, :, None] - instances[:, None], axis=-1).T
    others = range(1, len(distance))
    # best[cities, last] is the shortest path from city 0 through these cities that ends at the last.
    best = {(frozenset([city]), city): distance[0, city] for city in others}
    for size in others[1:]:
        for cities in map(frozenset, combinations(others, size)):
            for last in cities:
                rest = cities - {last}
                best[cities, last] = np.min([best[rest, city] + distance[city, last] for city in rest], axis=0)
    return np.min([best[frozenset(others), last] + distance[last, 0] for last in others], axis=0)


def plot_results(model, tours, gaps, path):
    figure, panels = plt.subplot_mosaic("AABC", figsize=(11, 3.2), layout="constrained")
    sb3_pg.plot_history(model, window=1024, ax=panels["A"]).set_title("Training, mean of the last 1,024 episodes")
    order = gaps.argsort()
    for panel, name, index in ((panels["B"], "Median", order[len(order) // 2]), (panels["C"], "Worst", order[-1])):
        panel.plot(*np.vstack([tours[index], tours[index, 0]]).T, "o-")
        panel.plot(*tours[index, 0], "s", markersize=9)
        panel.set(title=f"{name}: {gaps[index]:.1%} too long", aspect=1, xlim=(0, 1), ylim=(0, 1))
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=102_400)
    parser.add_argument("--baseline", default="leave_one_out", choices=["leave_one_out", "greedy", "mean"])
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(arguments)
    output_directory = Path("logs/tours")
    torch.set_num_threads(1)

    model = create_model(options.baseline, options.group_size, options.seed)
    start_time = time.process_time()
    model.learn(total_episodes=options.episodes, progress_bar=True)
    print(f"Trained on {len(model.history):,} episodes in {time.process_time() - start_time:.0f} s of CPU time.")
    model.save(output_directory / "model")

    tours = compute_greedy_tours(model, n_instances=1000)
    lengths = compute_tour_length(tours)
    optima = compute_optimal_lengths(tours)
    gaps = lengths / optima - 1
    print(f"On {len(tours):,} unseen instances, tours average {lengths.mean():.3f} and optima {optima.mean():.3f}.")
    print(f"The mean gap is {gaps.mean():.2%}, and {np.mean(gaps < 1e-9):.0%} of the tours are optimal.")
    plot_results(model, tours, gaps, output_directory / "tours.png")
    print(f"Wrote {output_directory / 'model.zip'} and {output_directory / 'tours.png'}")


if __name__ == "__main__":
    main()
