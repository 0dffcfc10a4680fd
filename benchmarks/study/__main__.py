"""Run the study, or what is left of it, and write its tables and plots."""

import argparse
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from .plots import plot_study
from .report import format_report
from .runs import OPTIMIZERS, Study, get_arms
from .workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
parser.add_argument("data", type=Path, help="the directory of .npz files")
parser.add_argument("--out", type=Path, default=Path("out/study"))
parser.add_argument("--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help="run these and stop")
args = parser.parse_args()

threadpool_limits(1)
torch.set_num_threads(1)
torch.set_flush_denormal(True)
study = Study(args.data, args.out)
for name in args.only or WORKLOADS:
    for optimizer in OPTIMIZERS:
        for arm in ["shuffle", *get_arms(name)]:
            log2_rate, runs = study.get_tuned_runs(name, optimizer, arm)
            loss = sum(run["loss"] for run in runs) / len(runs)
            print(f"{name}, {optimizer}, {arm}: test loss {loss:.4f} at rate 2^{log2_rate:g}", flush=True)
if not args.only:
    (args.out / "report.md").write_text(format_report(study))
    for optimizer in OPTIMIZERS:
        plot_study(study, optimizer, args.out / f"study-{optimizer}.png")
    print(f"wrote report.md and the plots to {args.out}")
