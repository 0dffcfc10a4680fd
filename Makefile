# The version in .python-version if it is installed, and otherwise any later one. The second search runs
# outside this directory, where pyenv's shims would insist on .python-version.
PRINT_EXECUTABLE = -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null
PYTHON ?= $(or $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) \
	|| { cd /; python3.15 $(PRINT_EXECUTABLE) || python3 $(PRINT_EXECUTABLE); }), \
	$(error Python 3.14 or later is not on PATH; pass PYTHON=/path/to/python))
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test check-types run-tests reference bench-setup

demo: .venv/.has-demo
	.venv/bin/python examples/demo.py

# The tests often wait for a server, so mypy runs beside them.
test: .venv/.has-test .tools/bin/weed reference
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/lint-imports
	$(MAKE) --no-print-directory -j 2 check-types run-tests

check-types: .venv/.has-test
	.venv/bin/mypy

# The bytecode spares each subprocess from compiling, even under PYTHONDONTWRITEBYTECODE. OpenMP's threads would
# otherwise spin on the core that the other test process needs.
run-tests: .venv/.has-test
	.venv/bin/python -m compileall -q client/typicality service
	OMP_WAIT_POLICY=passive .venv/bin/pytest -n 2 --dist loadfile -rs

# The API reference, from the docstrings. Any warning of pdoc's fails the build.
reference: .venv/.has-test
	PYTHONWARNINGS=error::UserWarning:pdoc .venv/bin/pdoc --docformat google --no-show-source -o out/reference \
		typicality typicality.index.info typicality.theory typicality.sdca typicality.torch typicality.torch.accelerate \
		typicality.torch.lightning typicality.torch.sentence_transformers typicality.torch.transformers \
		typicality.torch.transforms typicality.torch.trl

bench-setup: .venv/.has-bench

.venv/.has-%: pyproject.toml constraints.txt
	test -x .venv/bin/pip || "$(PYTHON)" -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@

# SeaweedFS, docker-compose and jq, for the tests of the cluster.
.tools/bin/weed:
	@if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes -p $(CURDIR)/.tools -c conda-forge seaweedfs=4.18 docker-compose jq; \
	else echo "micromamba is not installed, so tests whose programs are missing will be skipped"; fi
