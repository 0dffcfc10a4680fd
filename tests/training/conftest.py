import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def freeze_imported_objects():
    """The Trainer collects garbage before each run, which would otherwise scan every imported module."""
    gc.freeze()
    yield
    gc.unfreeze()
