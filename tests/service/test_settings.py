"""Settings and limits from environment variables."""

import pytest

import typicality
from processes import run_python
from typicality_service.limits import IMAGE_ENCODER, TEXT_ENCODER, Limits
from typicality_service.settings import Settings


def test_service_defaults_allow_no_roots_and_only_the_default_encoders(monkeypatch):
    for name in ("ROOTS", "ENCODERS", "MAX_ROWS"):  # as compose.yaml passes unset variables
        monkeypatch.setenv(f"TYPICALITY_{name}", "")
    expected = Limits(roots=(), encoders=(TEXT_ENCODER, IMAGE_ENCODER))
    assert Limits.from_environment(is_service=True) == expected


def test_roots_and_encoders_apply_only_to_a_service(monkeypatch):
    monkeypatch.setenv("TYPICALITY_ROOTS", "/data, s3://bucket/prefix,")
    monkeypatch.setenv("TYPICALITY_ENCODERS", ",")
    monkeypatch.setenv("TYPICALITY_MAX_ROWS", "7")
    monkeypatch.setenv("TYPICALITY_PORT", "tcp://api:8000")  # not a limit, so it is not validated
    expected = Limits(max_rows=7, roots=("/data", "s3://bucket/prefix"), encoders=())
    assert Limits.from_environment(is_service=True) == expected
    assert Limits.from_environment(is_service=False) == Limits(max_rows=7)
    assert Limits().max_rows == 200_000_000


@pytest.mark.parametrize("value", ["many", "-1", "1.5", "64GiB"])
def test_invalid_limit_error_names_the_variable_and_value(monkeypatch, value):
    monkeypatch.setenv("TYPICALITY_MAX_FILES", value)
    with pytest.raises(typicality.InputError, match=f"'{value}'.*TYPICALITY_MAX_FILES"):
        Limits.from_environment(is_service=False)


def test_flags_override_the_environment(monkeypatch):
    monkeypatch.setenv("TYPICALITY_PORT", "1234")
    monkeypatch.setenv("TYPICALITY_WORKERS", "3")
    settings = Settings.from_flags(port=4321, workers=None)
    assert (settings.port, settings.workers) == (4321, 3)


def test_stages_and_kernels_do_not_import_pydantic():
    modules = "sys, typicality_service.stages.embed, typicality_service.kernels.cpu.backend"
    assert run_python(f"import {modules}; print('pydantic' in sys.modules)") == "False"
