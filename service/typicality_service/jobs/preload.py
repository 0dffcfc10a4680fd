"""Dask's preload module for each new worker process."""

import logging
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress

import numpy as np
import psutil
from distributed import Worker

from typicality_service.logs import configure_json_logging


def dask_setup(worker: Worker) -> None:
    configure_json_logging()
    # A build uses every core, and an API on the same machine must stay responsive.
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(5)
    # Ctrl-C signals the whole process group. The parent process then closes this worker gracefully.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=warm_up_kernels, daemon=True).start()


def dask_teardown(worker: Worker) -> None:
    from typicality_service.jobs.worker import close_worker

    close_worker()


def warm_up_kernels() -> None:
    """Run a small build, so that the kernels are loaded or compiled before the first job."""
    import typicality

    rows = np.random.default_rng(0).integers(256, size=(4200, 3), dtype=np.uint8)
    # If the process exits during the build, starting a thread raises RuntimeError.
    with suppress(RuntimeError), tempfile.TemporaryDirectory() as store:
        typicality.build(rows, store=store, progress=False, quality="fast", perplexity=5)
        logging.getLogger("typicality.jobs").info("worker warm")
