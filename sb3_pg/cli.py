"""The ``sb3-pg`` command."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence

from sb3_pg import __version__
from sb3_pg.extras import MissingExtraError
from sb3_pg.validation import UsageError

#: Command → the function that runs it, as a path in this package, and its summary.
COMMANDS = {
    "train": ("zoo.scripts:train", "train or tune with RL Zoo"),
    "enjoy": ("zoo.scripts:enjoy", "run a trained agent"),
    "export": ("zoo.export_command:export_run", "write a run's policy as a plain SB3 zip and as ONNX"),
    "benchmark": ("benchmark.command:compare_algorithms", "compare algorithms over envs and seeds"),
    "variance": ("diagnostics.command:compare_estimators", "compare the gradient estimators on a saved model"),
    "plot_train": ("zoo.scripts:plot_train", "plot training rewards"),
    "all_plots": ("zoo.scripts:plot_evaluations", "plot evaluations, and export them"),
    "plot_from_file": ("zoo.scripts:plot_from_file", "plot what all_plots exported"),
    "record_video": ("zoo.scripts:record_video", "record a video of a trained agent"),
    "record_training": ("zoo.scripts:record_training", "record a video of every checkpoint of a run"),
    "push_to_hub": ("zoo.scripts:push_to_hub", "upload a run to the Hugging Face Hub"),
    "load_from_hub": ("zoo.scripts:load_from_hub", "download a run from the Hugging Face Hub"),
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="sb3-pg",
        description="Each command has its own --help.",
        epilog="\n".join(f"{name:17}{summary}" for name, (_, summary) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"sb3-pg {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="command")
    command = parser.parse_args(argv[:1]).command
    sys.path.append(os.getcwd())  # As with ``python -m``, configs may name the user's own modules.
    function_path, _ = COMMANDS[command]
    try:
        run_command = pkgutil.resolve_name(f"sb3_pg.{function_path}")
        run_command(argv[1:])
    except (MissingExtraError, UsageError) as error:
        sys.exit(f"sb3-pg {command}: {error}")
