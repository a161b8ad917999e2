"""Prints the tables in docs/speed.md."""

import argparse
import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

from benchmarks import costs, features, gpu, limits, rates, scaling

SECTIONS = {
    "rates": rates.compare_with_sb3,
    "callbacks": features.measure_callbacks,
    "inputs": features.measure_inputs,
    "options": features.measure_options,
    "cli": costs.measure_command_line,
    "startup": costs.measure_startup,
    "rejax": limits.compare_with_rejax,
    "rltools": limits.compare_with_rltools,
    "env": limits.compare_with_env,
    "corridor": limits.compare_with_numpy,
    "threshold": costs.measure_time_to_threshold,
    "memory": costs.measure_memory,
    "diagnostics": costs.measure_diagnostics,
    "workers": scaling.measure_workers,
    "gpu": gpu.against_sb3,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3, help="rounds of interleaved runs; the median is shown")
    parser.add_argument("--case", default="", help="a regular expression that selects rows of the section rates")
    parser.add_argument("--rejax-python", help="a Python with rejax==0.1.3 and gymnax==0.0.9")
    parser.add_argument("--rltools-python", help="a Python with rltools[mkl]==2.2.1 and gymnasium")
    args = parser.parse_args()
    unknown = set(args.sections) - set(SECTIONS)
    if unknown:
        parser.error(f"unknown section {', '.join(unknown)}")
    for name in args.sections or SECTIONS:
        print(f"\n## {name}\n", flush=True)
        SECTIONS[name](args)
