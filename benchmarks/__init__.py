"""Run each benchmark from the repository root, as `PYTHONPATH=tests python -m benchmarks.NAME`.

`overheads`, `serving`, `fault_injection` and `features` need `tests` on the path: they start a service, a
cluster or a browser with the test suite's helpers.
"""
