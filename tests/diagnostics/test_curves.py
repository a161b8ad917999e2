"""``plot_history`` and the figure layout."""

from collections import deque

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import REINFORCE, plot_history
from sb3_pg.diagnostics.plotting import create_panels, format_ticks
from sb3_pg.history import History

pyplot = pytest.importorskip("matplotlib.pyplot")


class EpisodeIndexEnv(gym.Env):
    """Episodes have two steps, and the nth finished episode returns n."""

    observation_space = gym.spaces.Box(0, 1)
    action_space = gym.spaces.Discrete(2)
    episode_count = 0

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == 2
        self.episode_count += terminated
        return np.zeros(1, np.float32), float(terminated * self.episode_count), terminated, False, {}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def create_history(*returns):
    history = History()
    for index, episode_return in enumerate(returns, 1):
        history.add([episode_return], [2], 2 * index)
    return history


def train_ppo(env, **kwargs):
    return PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, **kwargs).learn(8)


def get_points(*args, **kwargs):
    return plot_history(*args, **kwargs).lines[0].get_xydata()


def test_each_label_has_a_mean_that_ends_with_its_shortest_run():
    runs = [create_history(1, 2, 90, 5), create_history(-90, 4, 6), create_history(2, 3, 6)]
    axes = plot_history({"three": runs, "_one $^$": runs[0]})
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["three", "_one $^$"]
    assert_allclose(axes.lines[0].get_xydata(), [[1, -29], [2, 3], [3, 34]])
    assert len(axes.collections) == 1
    axes.figure.savefig("curves.svg")  # Raises if the label is parsed as a formula.


def test_interval_is_not_clipped_to_the_observed_range():
    (band,) = plot_history([create_history(10, 10), create_history(20, 20)]).collections
    heights = band.get_paths()[0].vertices[:, 1]
    assert [heights.min(), heights.max()] == pytest.approx([15 - 63.531, 15 + 63.531], abs=1e-3)


def test_window_smooths_returns_and_steps_set_x_axis():
    history = create_history(1, 2, 90, 5)
    assert_allclose(get_points(history, window=2)[:, 1], [1, 1.5, 46, 47.5])
    assert_allclose(get_points(history, "steps")[[0, -1]], [[2, 1], [8, 5]])


def test_model_is_read_through_its_history():
    model = REINFORCE("MlpPolicy", EpisodeIndexEnv(), backend="torch")
    with pytest.raises(ValueError, match=r"finished an episode, unlike the runs of 'untrained'"):
        plot_history({"untrained": model})
    assert_allclose(get_points(model.learn(total_episodes=3))[:, 1], [1, 2, 3])


@pytest.mark.parametrize("stats_window_size", [2, 100])
def test_sb3_model_gives_its_training_episodes_only(stats_window_size):
    env = make_vec_env(EpisodeIndexEnv, 2)
    train_ppo(env)
    model = train_ppo(env, stats_window_size=stats_window_size)
    evaluate_policy(model, env, 2)
    assert_allclose(get_points(model)[:, 1], [5, 5, 6, 6, 7, 7, 8, 8])
    assert_allclose(get_points(model, "steps")[-1], [16, 8])


def test_sb3_model_with_incomplete_episode_records_is_rejected():
    model = PPO("MlpPolicy", EpisodeIndexEnv())
    model.ep_info_buffer = deque([{"r": 1, "l": 2, "t": 0.5}], maxlen=1)
    with pytest.raises(ValueError, match=r"PPO keeps only its last 1 episodes.*monitor_dir"):
        plot_history(model)


def test_monitor_directories_are_read(tmp_path):
    directory = tmp_path / "run [1]"
    train_ppo(make_vec_env(EpisodeIndexEnv, monitor_dir=str(directory)))
    assert_allclose(get_points(str(directory)), [[1, 1], [2, 2], [3, 3], [4, 4]])
    assert_allclose(get_points([directory, create_history(3, 4, 5, 6)], "steps")[-1], [8, 5])
    with pytest.raises(ValueError, match=r"runs of 'typo': missing is not a directory with \*monitor.csv"):
        plot_history({"typo": "missing"})


def test_long_labels_fit_below_the_panels():
    with create_panels(["Title"], ["figure.png"], "x", "y") as (panel,):
        for index in range(5):
            panel.plot([0, 1], label=f"_candidate {index} " + "with a long description " * 4)
    (legend,) = panel.figure.legends
    extent = legend.get_window_extent()
    assert len(legend.get_texts()) == 5
    assert 0 <= extent.x0 < extent.x1 <= panel.figure.bbox.width
    assert panel.get_position().height * panel.figure.get_figheight() > 2.5


def test_logarithmic_axis_within_one_decade_has_ticks():
    axes = pyplot.subplots()[1]
    axes.set(xscale="log", xlim=(1500, 6000))
    format_ticks(axes.xaxis)
    labels = [label.get_text() for label in axes.get_xticklabels() if 1500 < label.get_position()[0] < 6000]
    assert labels == ["2k", "5k"]
