"""Each training example runs unmodified and reaches a minimum accuracy."""

import gc
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
# A framework's example is with_NAME.py, and prints "accuracy VALUE". These two have tests of their own.
FRAMEWORK_EXAMPLES = sorted({path.stem for path in EXAMPLES.glob("with_*.py")} - {"with_numpy", "with_torch"})
# Lightning warns about worker counts and idle devices, and calls deprecated parts of torch.
FRAMEWORK_WARNINGS = ("ignore:::lightning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def isolate_example(request, tmp_path_factory, tmp_path, monkeypatch):
    if "keras" in request.node.name:
        pytest.importorskip("keras")
    monkeypatch.setenv("TYPICALITY_STORE", str(tmp_path_factory.getbasetemp() / "examples-store"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)


def parse_accuracies(output):
    return [float(value) for value in re.findall(r"accuracy ([\d.]+)", output)]


def run_example(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return parse_accuracies(capsys.readouterr().out)


@pytest.mark.filterwarnings(*FRAMEWORK_WARNINGS)
@pytest.mark.parametrize("name", FRAMEWORK_EXAMPLES)
def test_framework_example_learns(name, capsys):
    assert run_example(name, capsys)[-1] > 0.6


@pytest.mark.parametrize("name", ["with_sentence_transformers", "with_trainer", "with_trl"])
def test_example_without_its_three_typicality_lines_is_a_stock_recipe(name, capsys):
    source = (EXAMPLES / f"{name}.py").read_text()
    assert sum("typicality" in line or "sampler=" in line for line in source.splitlines()) <= 3
    source = re.sub(r"^ *(import typicality|\w*sampler=.*)\n", "", source, flags=re.MULTILINE)
    source = re.sub(r"(?<=from )typicality\.torch\.|ContrastiveBatches, ", "", source)
    assert "typicality" not in source
    exec(source, {"__name__": "__main__"})
    assert parse_accuracies(capsys.readouterr().out)[-1] > 0.5


def find_documented_diffs():
    """Return each diff in the manual that names an example, as its path and its pairs of lines."""
    manual = "".join(page.read_text() for page in sorted(EXAMPLES.parent.glob("docs/*.md")))
    return [
        pytest.param(name, re.findall(r"^-(.*)\n\+(.*)", lines, re.MULTILINE), id=name)
        for name, lines in re.findall(r"```diff\n--- examples/(\S+)\n(.*?)```", manual, re.DOTALL)
    ]


@pytest.mark.filterwarnings(*FRAMEWORK_WARNINGS, "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("name", "changes"), find_documented_diffs())
def test_example_is_within_three_lines_of_a_stock_script(name, changes, capsys):
    assert 0 < len(changes) <= 3
    source = (EXAMPLES / name).read_text()
    for stock_line, line in changes:
        assert source.count(f"\n{line}\n") == 1
        source = source.replace(line, stock_line)
    assert "Sampler" not in source
    exec(source, {"__name__": "__main__"})  # stock WebDataset leaves its files open
    gc.collect()
    assert parse_accuracies(capsys.readouterr().out)[-1] > 0.6


def test_torch_example_learns_and_resumes_from_its_last_checkpoint(capsys):
    first = run_example("with_torch", capsys)
    assert first[-1] > 0.9
    assert run_example("with_torch", capsys) == first[-1:]


def test_numpy_example_learns_without_torch():
    code = "import runpy, sys; runpy.run_path(sys.argv[1]); assert 'torch' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", code, EXAMPLES / "with_numpy.py"], text=True)
    assert parse_accuracies(output)[-1] > 0.87  # 0.88 to 0.91 over seeds, with this sampler or shuffling
