"""Train on CartPole, evaluate, save and reload the model, and draw the learning curve."""

from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import REINFORCEBaseline, plot_history

output_directory = Path("logs/demo")
model = REINFORCEBaseline("MlpPolicy", "CartPole-v1", seed=1).learn(progress_bar=True)
model.save(output_directory / "cartpole")

for name, agent in (("Trained", model), ("Reloaded", REINFORCEBaseline.load(output_directory / "cartpole"))):
    mean, std = evaluate_policy(agent, make_vec_env("CartPole-v1", n_envs=20, seed=1), n_eval_episodes=20)
    print(f"{name} model: {mean:.1f} ± {std:.1f} over 20 episodes (500 is the best possible)")

axes = plot_history(model, "steps", window=20)
axes.set_title("REINFORCEBaseline on CartPole-v1, mean of the last 20 episodes")
axes.figure.savefig(output_directory / "learning_curve.png")
print(f"Wrote {output_directory / 'cartpole.zip'} and {output_directory / 'learning_curve.png'}")
