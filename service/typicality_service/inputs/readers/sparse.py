"""Reader for the .npz files that `scipy.sparse.save_npz` writes."""

from pathlib import Path

import numpy as np
from scipy import sparse

from typicality.core.validation import format_row_indices
from typicality.errors import InputError
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.limits import Limits


def read_sparse(path: Path, limits: Limits) -> sparse.csr_array:
    """Return the matrix in canonical CSR format, with finite float64 values."""
    with translate_read_errors("the sparse matrix"):
        with np.load(path) as archive:
            limits.check_shape(archive["shape"].tolist())
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # SciPy's compiled loops do not bounds-check the indices
        matrix = sparse.csr_array(matrix).astype(np.float64, casting="same_kind")
        matrix.sum_duplicates()
    nonfinite_positions = np.flatnonzero(~np.isfinite(matrix.data))
    if len(nonfinite_positions):
        rows = np.unique(np.searchsorted(matrix.indptr, nonfinite_positions, side="right") - 1)
        raise InputError(f"the data has NaN or infinity in {format_row_indices(rows)} (counting from 0)")
    return matrix
