"""``sb3-pg export``: a Zoo run's model with its ``VecNormalize`` statistics. It creates no env."""

import argparse
import pickle
from pathlib import Path

from huggingface_sb3 import EnvironmentName

from sb3_pg import env_ids
from sb3_pg.export import onnx_file, sb3_zip
from sb3_pg.export.source import ExportError, ExportSource, create_source
from sb3_pg.extras import MissingExtraError
from sb3_pg.validation import UsageError
from sb3_pg.zoo import runs
from sb3_pg.zoo.config import ALGORITHMS

FORMAT_SUFFIXES = {"sb3": ".zip", "onnx": ".onnx"}


def export_run(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    packages, env_id = env_ids.split_env_id(args.env)
    env_ids.import_packages([*args.gym_packages, *packages])
    _, model_path, _ = runs.locate_model(
        args.exp_id, args.folder, args.algo, env_id, args.load_best, args.load_checkpoint, args.load_last_checkpoint
    )
    source = _load_source(args.algo, Path(model_path), env_id)
    output_directory = args.output or Path(model_path).parent / "export"
    name = Path(model_path).stem if args.output is None else EnvironmentName(env_id)
    paths = {each: output_directory / f"{name}{FORMAT_SUFFIXES[each]}" for each in args.format}
    if any(path.resolve() == Path(model_path).resolve() for path in paths.values()):
        raise UsageError(f"The export would replace {model_path}. Choose another --output directory.")

    # One format may succeed where the other cannot.
    errors = []
    for format_name, path in paths.items():
        try:
            _write_file(source, format_name, path, args.channels_last)
        except (ExportError, MissingExtraError, OSError) as error:
            errors.append(f"{path} was not written. {error}")
    if errors:
        raise UsageError("\n".join(errors))


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sb3-pg export", description="Write a Zoo run's policy as files that run without sb3-pg."
    )
    add = parser.add_argument
    add("--env", required=True, help="the env's id, or package:Env-v0")
    add("--algo", default="reinforce_baseline", choices=ALGORITHMS, help="the run's algorithm")
    add("-f", "--folder", default="logs", help="the Zoo's log directory")
    add("--exp-id", type=int, default=0, help="the run's number (default: the latest)")
    add("--format", nargs="+", choices=FORMAT_SUFFIXES, default=list(FORMAT_SUFFIXES), help="(default: both)")
    add("-o", "--output", type=Path, help="the output directory (default: export/ in the run's directory)")
    add("--channels-last", action="store_true", help="the ONNX graph takes images as (batch, height, width, channels)")
    add("--gym-packages", nargs="+", default=[], help="modules to import before the model is loaded")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--load-best", action="store_true", help="export the model with the best evaluation")
    add("--load-checkpoint", type=int, metavar="TIMESTEPS", help="export the checkpoint at this step count")
    add("--load-last-checkpoint", action="store_true", help="export the last checkpoint")
    return parser


def _load_source(algo: str, model_path: Path, env_id: str) -> ExportSource:
    statistics_path = runs.find_statistics(model_path, env_id)
    try:
        model = ALGORITHMS[algo].load(model_path, device="cpu")
    except ValueError as error:
        raise UsageError(str(error)) from error
    source = create_source(model)
    if statistics_path is None:
        return source
    content = statistics_path.read_bytes()
    try:
        normalizes_observations = pickle.loads(content).norm_obs
    except (pickle.UnpicklingError, EOFError) as error:
        raise UsageError(f"{statistics_path} is truncated or damaged: {error}") from error
    return source._replace(pickled_vec_normalize=content) if normalizes_observations else source


def _write_file(source: ExportSource, format_name: str, path: Path, channels_last: bool) -> None:
    has_statistics = source.pickled_vec_normalize is not None
    if format_name == "onnx":
        onnx_file.export_onnx(source, path, channels_last)
        print(f"Wrote {path}" + (", which includes the VecNormalize statistics" if has_statistics else ""))
        return
    sb3_zip.export_sb3(source, path)
    print(f"Wrote {path}, for {sb3_zip.get_algorithm_class(source.policy).__name__}.load")
    if has_statistics:
        print(f"Wrote {sb3_zip.get_statistics_path(path)}, for VecNormalize.load")
