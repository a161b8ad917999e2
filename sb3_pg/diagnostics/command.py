"""``sb3-pg variance``."""

import argparse
import re
from contextlib import closing
from pathlib import Path
from types import ModuleType

import sb3_contrib
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_pg import env_ids
from sb3_pg.algorithms.a2c import A2C
from sb3_pg.algorithms.reinforce import REINFORCE
from sb3_pg.algorithms.reinforce_baseline import REINFORCEBaseline
from sb3_pg.diagnostics.report import plot_over_training
from sb3_pg.diagnostics.variance import gradient_variance
from sb3_pg.extras import import_extra
from sb3_pg.serialization import archive
from sb3_pg.validation import UsageError


def compare_estimators(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "sb3-pg variance", description="Compare the gradient estimators on a saved model or a Zoo run."
    )
    add = parser.add_argument
    add("model", nargs="?", type=Path, help="a saved model; leave it out to use a Zoo run")
    add("--env", required=True, help="the env's id, or package:Env-v0")
    add("--vec-normalize", type=Path, help="the model's saved VecNormalize, if it is not from a Zoo run")
    add("--algo", default="reinforce_baseline", help="the Zoo run's algorithm")
    add("-f", "--folder", default="logs", help="the Zoo's log directory")
    add("--exp-id", type=int, default=0, help="the Zoo run's number (default: the latest)")
    add("--checkpoints", action="store_true", help="measure each of the run's checkpoints too")
    add("--n-episodes", type=int, default=256)
    add("--group-size", type=int, help="run groups that share a start, and add the greedy baseline")
    add("--seed", type=int, default=0)
    add("-o", "--output", type=Path, help="directory for variance.md and variance.png (default: the model's)")
    add("--gym-packages", nargs="+", default=[], help="modules that register envs")
    args = parser.parse_args(argv)
    import_extra("matplotlib", "plot")
    packages, args.env = env_ids.split_env_id(args.env)
    env_ids.import_packages([*args.gym_packages, *packages])
    try:
        _write_reports(args)
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from error


def _write_reports(args: argparse.Namespace) -> None:
    model_path = args.model or _import_zoo_runs().find_model(args.folder, args.algo, args.env, args.exp_id)
    checkpoints = _find_checkpoints(model_path.parent) if args.checkpoints else []
    reports = {}
    for path in [*checkpoints, model_path]:
        model = _load_model(path)
        with closing(_create_env(args, path)) as env:
            reports[model.num_timesteps] = gradient_variance(
                model, args.n_episodes, env=env, group_size=args.group_size, seed=args.seed, progress_bar=True
            )
    reports = dict(sorted(reports.items()))
    tables = "\n".join(
        f"After {steps:,} steps, on {args.n_episodes} episodes:\n\n{report}\n" for steps, report in reports.items()
    )
    output_directory = args.output or model_path.parent
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "variance.md").write_text(tables, encoding="utf-8")
    if args.checkpoints:
        plot_over_training({args.env: reports}, output_directory / "variance.png")
    else:
        reports[model.num_timesteps].plot(output_directory / "variance.png", args.env)
    print(f"{tables}\nWrote variance.md and variance.png to {output_directory}")


def _find_checkpoints(directory: Path) -> list[Path]:
    """The files that ``CheckpointCallback`` has written there."""
    paths = [path for path in sorted(directory.iterdir()) if re.fullmatch(r".*_\d+_steps\.zip", path.name)]
    if not paths:
        raise UsageError(f"{directory} has no checkpoints. Train with --save-freq.")
    return paths


def _load_model(path: Path) -> OnPolicyAlgorithm:
    data = archive.read_archive(path)[1]
    name = archive.get_saved_algorithm(data)
    policy = str(data.get("policy_class"))
    classes: dict[str, type[OnPolicyAlgorithm]] = {cls.algorithm: cls for cls in (REINFORCE, REINFORCEBaseline, A2C)}
    classes |= {"SB3's A2C": stable_baselines3.A2C, "SB3's PPO": stable_baselines3.PPO}
    if name not in classes:
        raise UsageError(f"{path} was saved by {name}; this works on sb3-pg's algorithms, A2C and PPO.")
    if name == "SB3's PPO" and "sb3_contrib" in policy:
        classes[name] = sb3_contrib.MaskablePPO if "maskable" in policy else sb3_contrib.RecurrentPPO
    return classes[name].load(path, device="cpu")


def _create_env(args: argparse.Namespace, model_path: Path) -> VecEnv:
    is_zoo_run = (model_path.parent / args.env.replace("/", "-") / "config.yml").is_file()
    runs = _import_zoo_runs() if is_zoo_run else None  # Importing the Zoo registers further envs.
    env_ids.validate_env_id(args.env)
    if runs is not None:
        return runs.create_run_env(model_path, args.env)
    env = make_vec_env(args.env)
    return VecNormalize.load(args.vec_normalize, env) if args.vec_normalize else env


def _import_zoo_runs() -> ModuleType:
    """Only a Zoo run needs the extra."""
    import_extra("sb3_pg.zoo", "zoo").register()
    return import_extra("sb3_pg.zoo.runs", "zoo")
