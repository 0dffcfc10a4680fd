"""Progress reporting for builds and uploads."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called with the name of the current stage and the completed fraction of that stage.
ProgressCallback = Callable[[str, float], None]
# A callback, or whether to draw a bar. None draws one in a terminal or a notebook.
ProgressOption = bool | ProgressCallback | None
BAR_FORMAT = "{desc:<10} [{bar:30}] {percentage:3.0f}%"


@contextmanager
def open_progress_bar(progress: ProgressOption) -> Iterator[ProgressCallback]:
    """Yield the callback that `progress` selects. A bar is drawn on stderr, and erased on exit."""
    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    if callable(progress):
        yield progress
    elif progress:
        with _open_tqdm_bar() as callback:
            yield callback
    else:
        yield lambda stage, fraction: None


@contextmanager
def _open_tqdm_bar() -> Iterator[ProgressCallback]:
    from tqdm import tqdm  # imported here to keep `import typicality` fast

    # By default tqdm leaves a monitor thread running, which makes a later fork unsafe, and creates a
    # multiprocessing lock, after which `multiprocessing.set_start_method` raises.
    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    with Bar(desc="starting", total=100, bar_format=BAR_FORMAT, ascii=" #", leave=False) as bar:

        def update_bar(stage: str, fraction: float) -> None:
            percent = round(100 * fraction)
            if (stage, percent) != (bar.desc, bar.n):
                bar.n = percent
                bar.set_description_str(stage)

        yield update_bar
