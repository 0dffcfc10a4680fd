"""The manual's links resolve, and its Python examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), anchor


def get_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(get_python_blocks, PAGES)], ids=lambda page: page.name)
def test_python_examples_run_in_order(page, request, tmp_path, monkeypatch):
    source = "\n".join(get_python_blocks(page))
    if "Client" in source:
        monkeypatch.setenv("TYPICALITY_URL", request.getfixturevalue("service").url)
    monkeypatch.setenv("TYPICALITY_STORE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    exec(compile(source, str(page), "exec"), namespace)
    if page.name in ("README.md", "methods.md"):
        assert all(parameter.grad is not None for parameter in namespace["model"].parameters())
