"""An adapter refuses a framework whose version is outside its range."""

import importlib
import sys
from importlib import metadata

import pytest

from typicality.core.versions import check_version


@pytest.mark.parametrize("installed", ["5.27", "5.27.0", "5.27.0.dev0", "5.27.1+cpu", "5.100.0", "5.28rc1"])
def test_version_in_range_is_accepted(installed, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"framework": installed}.get)
    assert check_version("framework", minimum="5.27", below="6") is None


@pytest.mark.parametrize("installed", ["4.57.3", "5.3.0", "5.26.9", "6.0.0", "6.0.0rc1", "10.0"])
def test_version_out_of_range_is_named_with_the_requirement(installed, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"framework": installed}.get)
    with pytest.raises(ImportError, match=rf"framework {installed} .* 'framework>=5.27,<6'"):
        check_version("framework", minimum="5.27", below="6")


def test_missing_framework_is_named_with_the_requirement():
    with pytest.raises(ModuleNotFoundError, match="pip install 'absent-framework>=1,<2'"):
        check_version("absent-framework", minimum="1", below="2")


@pytest.mark.parametrize("adapter", ["sentence_transformers", "transformers", "trl"])
def test_importing_an_adapter_checks_its_framework(adapter, monkeypatch):
    name = f"typicality.torch.{adapter}"
    importlib.import_module("typicality.torch")
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(metadata, "version", lambda _: "0.9.0")
    with pytest.raises(ImportError, match=f"{adapter.replace('_', '-')} 0.9.0 is outside"):
        importlib.import_module(name)
