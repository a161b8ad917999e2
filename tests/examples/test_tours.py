import re
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch

from sb3_pg import REINFORCEBaseline


@pytest.fixture
def tours(import_example):
    return import_example("tours")


def test_only_reward_is_negative_tour_length(tours):
    env = tours.TourEnv(4)
    env.reset(seed=0)
    env.table[:, :2] = [[0, 0], [0.3, 0], [0.3, 0.4], [0, 0.4]]
    steps = [(env.action_masks().tolist(), *env.step(city)[1:3]) for city in (2, 1, 3)]
    assert steps == [([0, 1, 1, 1], 0, False), ([0, 1, 0, 1], 0, False), ([0, 0, 0, 1], pytest.approx(-1.8), True)]


def test_held_karp_matches_brute_force(tours):
    instances = np.random.default_rng(0).random((20, 7, 2))
    orders = [(0, *rest) for rest in permutations(range(1, 7))]
    assert tours.compute_optimal_lengths(instances) == pytest.approx(
        tours.compute_tour_length(instances[:, orders]).min(axis=1)
    )


def test_city_scores_are_permutation_equivariant(tours):
    env = tours.TourEnv()
    order = [0, 5, 3, 9, 1, 2, 8, 7, 4, 6]
    env.reset(seed=0)
    table = torch.from_numpy(env.step(3)[0][None])
    scores = tours.CityScores(env.observation_space)
    torch.testing.assert_close(scores(table[:, order]), scores(table)[:, order])


def test_short_run_learns_and_saved_model_reproduces_tours(tours, capsys):
    tours.main(["--episodes", "3072"])
    length, gap = re.search(r"average ([\d.]+).*gap is ([\d.]+)%", capsys.readouterr().out, re.DOTALL).groups()
    assert 0 < float(gap) < 15  # A random tour is about 80% too long.
    assert Path("logs/tours/tours.png").exists()
    greedy_tours = tours.compute_greedy_tours(REINFORCEBaseline.load("logs/tours/model"), 1000)
    assert f"{tours.compute_tour_length(greedy_tours).mean():.3f}" == length
    assert all(len(np.unique(tour, axis=0)) == 10 for tour in greedy_tours)
