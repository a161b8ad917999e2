"""Figures 13.1 and 13.2 of Sutton and Barto's Reinforcement Learning (2nd edition). See docs/tutorial.md."""

import gymnasium as gym
import matplotlib.pyplot as plt
import torch

from sb3_pg import REINFORCE, REINFORCEBaseline, plot_history

LEFT = 0
RIGHT = 1
BEST_RETURN = -6 - 4 * 2**0.5


class ShortCorridor(gym.Env):
    observation_space = gym.spaces.Discrete(1)  # All states give the same observation.
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        moves_right = action == (LEFT if self.state == 1 else RIGHT)  # The second state swaps the actions.
        self.state = self.state + 1 if moves_right else max(self.state - 1, 0)
        return 0, -1.0, self.state == 3, False, {}


def train_model(algorithm, n_episodes, seed, **learning_rates):
    env = gym.wrappers.TimeLimit(ShortCorridor(), 200)  # The update from a very long episode can make training diverge.
    model = algorithm.textbook(
        "MlpPolicy",
        env,
        gamma=1.0,
        n_episodes=1,
        batch_size=1,  # After each episode, one update for each of its steps.
        policy_kwargs={"net_arch": []},
        seed=seed,
        **learning_rates,
    )
    actor = model.policy.action_net
    critic = model.policy.value_net
    # A bias would get the same gradient as its weight, and so double the step size.
    actor.bias = None
    critic.bias = None
    actor.weight.data[:, 0] = torch.tensor([0.95, 0.05]).log()  # Nearly always left.
    critic.weight.data[:] = 0
    return model.learn(total_episodes=n_episodes)


def main(n_runs=100, n_episodes=1000):
    def collect_histories(algorithm, **learning_rates):
        return [train_model(algorithm, n_episodes, seed, **learning_rates).history for seed in range(n_runs)]

    step_size_curves = {
        f"Step size 2^{exponent}": collect_histories(REINFORCE, learning_rate=2**exponent)
        for exponent in (-12, -13, -14)
    }
    baseline_histories = collect_histories(REINFORCEBaseline, learning_rate=2**-9, vf_learning_rate=2**-6)
    baseline_curves = {
        "With a baseline, step sizes 2^-9 and 2^-6": baseline_histories,
        "Without, step size 2^-13": step_size_curves["Step size 2^-13"],
    }
    for number, curves in enumerate((step_size_curves, baseline_curves), 1):
        axes = plot_history(curves)
        axes.axhline(BEST_RETURN, color="gray", linestyle="--")
        axes.set(title=f"Figure 13.{number}: the short corridor, mean of {n_runs} runs", ylim=(-90, -8))
        plt.savefig(f"figure_13_{number}.png")
    return step_size_curves | baseline_curves


if __name__ == "__main__":
    for label, histories in main().items():
        final_return = sum(history.returns[-100:].mean() for history in histories) / len(histories)
        print(f"{label}: {final_return:.1f} at the end")
