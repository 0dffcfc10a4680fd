"""Check and time everything on a GPU: tests, builds, encoders, training with each sampler, and TorchDR."""

import subprocess
import sys
import traceback
from pathlib import Path

import torch

from benchmarks.gpu import builds, encoders, training
from benchmarks.measuring import make_parser, measure_time

TESTS_DIRECTORY = Path(__file__).parents[2] / "tests"


def run_tests(_):
    paths = [TESTS_DIRECTORY / name for name in ("kernels", "gpu")]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "6", *paths], check=True)


PARTS = {
    "tests": run_tests,
    "builds": builds.time_builds,
    "encoders": encoders.time_encoders,
    "training": training.time_samplers,
    "peers": builds.compare_with_peers,
}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failed_parts = []
    for name in args.parts:
        try:
            seconds, _ = measure_time(PARTS[name], args.data)
            print(f"\nThe part {name!r} took {seconds:.0f} s.", flush=True)
        except Exception:  # time on a GPU is scarce, so the other parts still run
            traceback.print_exc()
            failed_parts.append(name)
    if failed_parts:
        sys.exit(f"These parts failed: {', '.join(failed_parts)}")


if __name__ == "__main__":
    main()
