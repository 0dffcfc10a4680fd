"""Run the cluster's fault-injection test with more process kills than the test suite has time for."""

import argparse
import tempfile
from pathlib import Path

from compose_cluster import ComposeCluster
from faults import run_fault_injection


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ComposeCluster(Path(directory)) as cluster:
        counts = run_fault_injection(cluster, args.kills, args.seed)
        print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main()
