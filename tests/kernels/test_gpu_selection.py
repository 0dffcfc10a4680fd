"""The choice of GPUs and the fallback to the CPU. The driver and the cards are simulated."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import typicality
from processes import Process, wait_until
from typicality_service.kernels.devices import select_devices
from typicality_service.kernels.gpu import assignment, backend, self_test
from typicality_service.kernels.gpu.assignment import WorkerRegistration, list_assigned_gpus

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."
UNSUPPORTED_CARD = "CUDA error: no kernel image is available for execution on the device"
BUSY_CARD = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


def make_raising_function(message):
    def raise_error(*_):
        raise RuntimeError(f"{message}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    return raise_error


@pytest.fixture(autouse=True)
def simulate_four_gpus(monkeypatch):
    monkeypatch.setattr(assignment, "ctypes", SimpleNamespace(CDLL=lambda _: None))
    monkeypatch.setattr(assignment, "_detect_gpus", assignment._detect_gpus.__wrapped__)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    monkeypatch.setattr(self_test, "_use_default_settings", nullcontext)
    monkeypatch.setattr(self_test, "get_free_memory", lambda _: 2**40)
    monkeypatch.setattr(self_test, "select_verified_kernels", lambda _: backend.TorchKernels)
    monkeypatch.setattr(WorkerRegistration, "current", None)
    for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        (torch.cuda, "init", OLD_DRIVER),
        (self_test, "get_free_memory", BUSY_CARD),
        (self_test, "select_verified_kernels", UNSUPPORTED_CARD),
    ],
)
def test_gpu_failure_is_recorded_for_auto_and_raised_for_cuda(monkeypatch, tmp_path, module, name, message):
    monkeypatch.setattr(module, name, make_raising_function(message))
    info = typicality.build(np.eye(4), store=tmp_path).info
    assert (info["device"], info["built_by"]) == ("cpu", "cpu")
    assert message in info["device_note"]
    with pytest.raises(typicality.InputError) as raised:
        typicality.build(np.eye(4), device="cuda", store=tmp_path)
    assert message in str(raised.value)


def test_insufficient_gpu_memory_raises_for_cuda_and_selects_cpu_for_auto(monkeypatch, tmp_path):
    monkeypatch.setattr(self_test, "get_free_memory", lambda _: 2**20)
    with pytest.raises(typicality.TooLargeError, match="GPU memory"):
        typicality.build(np.eye(4), device="cuda", store=tmp_path)
    info = typicality.build(np.eye(4), store=tmp_path).info
    assert (info["device"], info["built_by"]) == ("cpu", "cpu")
    assert "GPU memory" in info["device_note"]


def test_missing_driver_raises_for_cuda_and_needs_no_note_for_auto(monkeypatch):
    monkeypatch.setattr(assignment.ctypes, "CDLL", lambda _: ctypes.CDLL("libmissing.so"))
    with pytest.raises(typicality.InputError, match="needs a CUDA GPU: no NVIDIA driver"):
        typicality.build(np.eye(4), device="cuda")
    assert select_devices("auto", 0) == (("cpu",), None)


def test_missing_torch_names_gpu_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "install the gpu extra" in select_devices("auto", 0).note


def test_selection_skips_full_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setattr(self_test, "get_free_memory", lambda gpu: 9 * (gpu in ("cuda:1", "cuda:3")))
    assert select_devices("auto", 5) == (("cuda:1",), None)
    assert select_devices("auto", 5, max_count=None) == (("cuda:1", "cuda:3"), None)


@pytest.mark.parametrize(
    ("environment", "current_index", "expected"),
    [
        ({}, 0, [0]),
        ({}, 2, [2]),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, 2, [2, 0, 1, 3]),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7", "LOCAL_RANK": "3"}, 0, [3]),
        ({"LOCAL_RANK": "1"}, 2, [2]),
    ],
)
def test_script_uses_only_gpus_that_are_its_own(monkeypatch, environment, current_index, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current_index)
    assert list_assigned_gpus() == [f"cuda:{index}" for index in expected]


def list_gpus_of_worker(registration):
    WorkerRegistration.current = registration
    return [int(name.removeprefix("cuda:")) for name in list_assigned_gpus()]


@pytest.mark.parametrize(
    "expected",
    [[[0, 1, 2, 3]], [[0, 2], [1, 3]], [[0, 3], [1], [2]], [[0], [1], [2], [3]], [[0], [1], [2], [3], [0]]],
)
def test_workers_divide_gpus(tmp_path, expected):
    registrations = [WorkerRegistration(tmp_path) for _ in expected]
    assert list(map(list_gpus_of_worker, registrations)) == expected


def test_workers_that_see_other_gpus_are_not_counted(monkeypatch, tmp_path):
    first = WorkerRegistration(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=4 + index))
    second = WorkerRegistration(tmp_path)
    assert first.get_rank_and_count() == second.get_rank_and_count() == (0, 1)


def test_killed_workers_gpus_go_to_others_until_it_restarts(tmp_path):
    script = f"""
import pathlib, time
from typicality_service.kernels.gpu import assignment
assignment.detect_gpus = lambda: {assignment.detect_gpus()!r}
DetectedGpus = assignment.DetectedGpus
registration = assignment.WorkerRegistration(pathlib.Path({str(tmp_path)!r}))
pathlib.Path({str(tmp_path)!r}, "registered").touch()
time.sleep(300)
"""
    with Process([sys.executable, "-c", script]):
        wait_until((tmp_path / "registered").exists)
        survivor = WorkerRegistration(tmp_path)
        assert list_gpus_of_worker(survivor) == [1, 3]
    assert list_gpus_of_worker(survivor) == [0, 1, 2, 3]
    restarted = WorkerRegistration(tmp_path)
    assert [list_gpus_of_worker(restarted), list_gpus_of_worker(survivor)] == [[0, 2], [1, 3]]
