import os

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from processes import Service

# Triton reads this on import, and collecting any test module may import it through another library.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["KERAS_BACKEND"] = "torch"  # Keras reads this on import
# Some model mirrors advise a timeout of decades, but httpcore2 2.19 cannot connect with one of over 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory):
    """Isolate the tests from the user's settings, stores and caches."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("TYPICALITY_", "AWS_"))]:
            patch.delenv(name)
        for name in ("TYPICALITY_STORE", "TYPICALITY_CACHE", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name) / "absent"))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def digits():
    return load_digits(return_X_y=True)


@pytest.fixture(scope="session")
def blobs():
    """Enough rows for inverted lists, and enough columns for PCA."""
    rng = np.random.default_rng(0)
    labels = rng.integers(8, size=6000)
    latent = 4 * rng.normal(size=(8, 10))[labels] + rng.normal(size=(6000, 10))
    return (latent @ rng.normal(size=(10, 80)) + 0.1 * rng.normal(size=(6000, 80))).astype(np.float32), labels


@pytest.fixture(scope="session")
def service(tmp_path_factory, isolated_directories):
    """A real `typicality serve`, with its embedded cluster."""
    with Service(tmp_path_factory.mktemp("service") / "store") as running_service:
        yield running_service
