"""The Zoo's own scripts, run with our algorithms registered."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import rl_zoo3.enjoy
import rl_zoo3.train
from huggingface_hub.utils import EntryNotFoundError, HfHubHTTPError
from huggingface_sb3 import EnvironmentName

from sb3_pg import env_ids
from sb3_pg.extras import import_extra
from sb3_pg.validation import UsageError
from sb3_pg.zoo import patches, register
from sb3_pg.zoo.manager import AUTOMATIC_EVAL_ENV_COUNT, Manager
from sb3_pg.zoo.vector_envs import VECTOR_ENVS

# These precede the user's arguments, which then override them.
_DEFAULT_ALGO_FLAGS = ["--algo", "reinforce_baseline"]
_DEFAULT_RUN_FLAGS = [*_DEFAULT_ALGO_FLAGS, "--folder", "logs"]


def train(argv: list[str], manager: type[Manager] = Manager) -> None:
    parser = _create_partial_parser("sb3-pg train")
    flags = parser.add_argument_group("flags that sb3-pg adds to the Zoo's, or changes")
    flags.add_argument("--verbose", help="1 prints SB3's tables, 0 only a summary (default: a progress bar)")
    flags.add_argument("--vec-env", choices=["dummy", "subproc", *VECTOR_ENVS])
    worker_flags = flags.add_mutually_exclusive_group()
    worker_flags.add_argument("--n-workers", type=int, help="run episodes in this many local processes")
    worker_flags.add_argument("--scheduler", help="run episodes on the Dask cluster at this address")
    parser.add_argument("-i", "--trained-agent", type=_validate_model_path, help=argparse.SUPPRESS)
    args, zoo_argv = parser.parse_known_args(argv)
    if args.trained_agent:
        zoo_argv.append(f"--trained-agent={args.trained_agent}")
    if {"-h", "--help"} & set(zoo_argv):
        parser.print_help()
    zoo_argv, packages = _resolve_env(zoo_argv)
    if packages:
        zoo_argv += ["--gym-packages", *packages]  # Saved with the run, and repeated in the suggested command.
    default_flags = [*_DEFAULT_ALGO_FLAGS, "--vec-env", "subproc" if args.vec_env == "subproc" else "dummy"]
    default_flags += ["--n-eval-envs", str(AUTOMATIC_EVAL_ENV_COUNT)]
    default_flags += ["--verbose", "0", "--progress"] if args.verbose is None else ["--verbose", args.verbose]
    with ExitStack() as stack:
        workers = {} if args.n_workers is None else {"n_workers": args.n_workers}
        if args.scheduler:
            client = stack.enter_context(import_extra("distributed", "dask").Client(args.scheduler))
            workers = {"executor": client.get_executor(pure=False)}
        manager_class = type("Manager", (manager,), {"workers": workers, "vector_env": args.vec_env})
        with _prepare_script("train", [*default_flags, *zoo_argv]), patches.use_manager(manager_class):
            rl_zoo3.train.train()


def enjoy(argv: list[str]) -> None:
    zoo_argv, _ = _resolve_env(argv)
    with _prepare_script("enjoy", [*_DEFAULT_RUN_FLAGS, *zoo_argv]):
        rl_zoo3.enjoy.enjoy()


def plot_train(argv: list[str]) -> None:
    with _prepare_script("plot_train", _convert_to_directory_names(argv)):
        import_extra("rl_zoo3.plots", "zoo").plot_train()


def plot_evaluations(argv: list[str]) -> None:
    with _prepare_script("all_plots", _convert_to_directory_names(argv)):
        import_extra("rl_zoo3.plots", "zoo").all_plots()


def plot_from_file(argv: list[str]) -> None:
    with _prepare_script("plot_from_file", argv):
        import_extra("rl_zoo3.plots", "zoo").plot_from_file()


def record_video(argv: list[str]) -> None:
    import_extra("moviepy", "video")
    zoo_argv, _ = _resolve_env(argv)
    with patches.use_playback_algorithms():
        _run_module("record_video", zoo_argv)


def record_training(argv: list[str]) -> None:
    import_extra("moviepy", "video")
    zoo_argv, packages = _resolve_env(argv)
    with patches.redirect_video_processes(packages):
        _run_module("record_training", zoo_argv)


def push_to_hub(argv: list[str]) -> None:
    if not {"--no-render", "-h", "--help"} & set(argv):
        import_extra("moviepy", "video")
    zoo_argv, _ = _resolve_env(argv)
    with patches.use_playback_algorithms(), patches.patch_model_card(), _convert_hub_errors():
        _run_module("push_to_hub", zoo_argv)


def load_from_hub(argv: list[str]) -> None:
    with patches.patch_hub_downloads(), _convert_hub_errors():
        try:
            _run_module("load_from_hub", argv)
        except ValueError as error:  # The run exists already, or TRUST_REMOTE_CODE is not set.
            raise UsageError(str(error)) from error


def _create_partial_parser(program: str) -> argparse.ArgumentParser:
    """A parser for some of the flags, which leaves the rest to the Zoo's."""
    return argparse.ArgumentParser(program, add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)


def _validate_model_path(path: str) -> str:
    if path and not (path.endswith(".zip") and Path(path).is_file()):
        raise argparse.ArgumentTypeError(f"{path} is not an existing .zip file")
    return path


def _resolve_env(argv: list[str]) -> tuple[list[str], list[str]]:
    """Import the packages of ``--env package:Env-v0`` and ``--gym-packages``.

    :return: The arguments with a plain env id and without ``--gym-packages``, and the packages.
    """
    parser = _create_partial_parser("sb3-pg")
    parser.add_argument("--env")
    parser.add_argument("--gym-packages", nargs="*", default=[])
    args, zoo_argv = parser.parse_known_args(argv)
    packages, env_id = env_ids.split_env_id(args.env or "")
    packages = [*args.gym_packages, *packages]
    env_ids.import_packages(packages)
    if args.env is not None:
        env_ids.validate_env_id(env_id)
        zoo_argv.append(f"--env={env_id}")
    return zoo_argv, packages


def _convert_to_directory_names(argv: list[str]) -> list[str]:
    """The plot scripts match ``--env`` against directory names, which have no package and no slash."""
    parser = _create_partial_parser("sb3-pg")
    parser.add_argument("-e", "--env", nargs="+")
    args, zoo_argv = parser.parse_known_args(argv)
    if args.env:
        zoo_argv += ["--env", *(str(EnvironmentName(env_id)) for env_id in args.env)]
    return zoo_argv


def _run_module(name: str, argv: list[str]) -> None:
    with _prepare_script(name, [*_DEFAULT_RUN_FLAGS, *argv]):
        patches.run_script(name)


@contextmanager
def _convert_hub_errors() -> Iterator[None]:
    try:
        yield
    except (HfHubHTTPError, EntryNotFoundError) as error:
        raise UsageError(f"The request to the Hugging Face Hub failed: {error}") from error


@contextmanager
def _prepare_script(name: str, argv: list[str]) -> Iterator[None]:
    register()
    with patches.use_arguments([f"sb3-pg {name}", *argv]), exit_on_termination_signal():
        yield


@contextmanager
def exit_on_termination_signal() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to ``SystemExit``, so that the code which stops child processes runs."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in signal.Signals:
            if is_main_thread and number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
