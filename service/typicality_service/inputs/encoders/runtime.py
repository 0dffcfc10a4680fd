"""ONNX Runtime sessions for converted models, which are cached on disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from typicality.core.filesystem import atomic_write, get_cache_directory
from typicality.core.hashing import digest_json
from typicality.errors import InputError

VERSION = 1  # of the conversions


def import_runtime() -> Any:
    """Return `onnxruntime`. Unless the variable is set first, it sends usage data to its publisher."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def open_session(settings: list[Any], convert: Callable[[], bytes]) -> Any:
    """Return a session for the ONNX model that `convert` returns, which is cached under `settings`.

    A session has no threads of its own. Several threads may call it at once, and it survives a fork.
    """
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    providers = ["CPUExecutionProvider"]
    key = digest_json([VERSION, *settings])
    path = get_cache_directory() / "models" / f"{key}.onnx"
    with suppress(Exception):  # a missing or truncated file; the runtime's errors have no narrower base class
        return runtime.InferenceSession(path, options, providers)
    model = convert()
    with suppress(InputError), atomic_write(path) as file:  # the cache directory may be read-only
        file.write(model)
    return runtime.InferenceSession(model, options, providers)
