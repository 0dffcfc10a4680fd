"""The two conditions under which the OpenMP runtimes of FAISS and torch coexist on macOS."""

import shutil

from numpy.fft import _pocketfft_umath as shared_library

from processes import run_python

SCRIPT = """
import sys
sys.path.insert(0, {directory!r})
def print_load_event(event, arguments):
    if event == "ctypes.dlopen" and str(arguments[0]).endswith("libomp.dylib"):
        print("libomp")
    elif event == "import" and arguments[0] == "faiss._swigfaiss":
        print("faiss")
sys.addaudithook(print_load_event)

import numpy as np, psutil
from typicality_service.kernels.devices import open_kernels
points = np.random.default_rng(0).normal(size=(8000, 16)).astype(np.float32)
with open_kernels("cpu") as kernels:
    thread_count = psutil.Process().num_threads()
    kernels.assign_to_centers(points, kernels.fit_kmeans(points, 64, 2))
    kernels.search_exact(points, points[:200], 10)
    print("new threads:", psutil.Process().num_threads() - thread_count)
"""


def test_faiss_loads_after_the_runtime_of_torch_and_starts_no_threads(tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").write_text("raise AssertionError('importing torch takes seconds')")
    shutil.copy(shared_library.__file__, tmp_path / "torch/lib/libomp.dylib")
    lines = run_python(SCRIPT.format(directory=str(tmp_path)), OMP_NUM_THREADS="4").splitlines()
    assert (lines[0], lines[-2:]) == ("libomp", ["faiss", "new threads: 0"])
