"""Typicality in PyTorch training loops.

The adapters are the submodules `lightning`, `pytorch_lightning`, `accelerate`, `transformers`, `trl` and
`sentence_transformers`, and `transforms` has the antithetic augmentation. Import them explicitly.
"""

from typicality.torch.data.batch_rows import Rows
from typicality.torch.data.loader import Loader
from typicality.torch.diagnostics.compare import compare
from typicality.torch.diagnostics.diagnose import diagnose
from typicality.torch.diagnostics.gradients import gradient_norms, gradient_sketches
from typicality.torch.optim.control_variate import ControlVariate
from typicality.torch.optim.saga import SAGA
from typicality.torch.optim.svrg import SVRG
from typicality.torch.streams.stream import Stream

__all__ = [
    "SAGA",
    "SVRG",
    "ControlVariate",
    "Loader",
    "Rows",
    "Stream",
    "compare",
    "diagnose",
    "gradient_norms",
    "gradient_sketches",
]
