"""Run the study on real networks, or what is left of it, and print its tables."""

import argparse
from pathlib import Path

import torch

from .report import format_scores, format_speedups
from .runs import WORKLOADS, Study
from .workload import Setup

parser = argparse.ArgumentParser(prog="python -m benchmarks.real", description=__doc__)
parser.add_argument("data", type=Path, help="a directory of NAME_train.parquet and NAME_test.parquet files")
parser.add_argument("--out", type=Path, default=Path("out/real"))
parser.add_argument("--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", default=list(WORKLOADS))
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--full-size", action="store_true", help="larger models on all rows, for a GPU")
args = parser.parse_args()

torch.set_num_threads(1)
torch.set_flush_denormal(True)
setup = Setup(args.data, args.full_size, "cuda" if torch.cuda.is_available() else "cpu")
output_directory = args.out / f"{setup.device}-{'full' if args.full_size else 'small'}"
studies = [Study(name, setup, output_directory, args.seeds) for name in args.only]
scores = format_scores(studies)
print(f"\n{format_speedups(studies)}\n\n{scores}")
