"""Index a dataset once, then train from better minibatches."""

from typicality import errors, samplers
from typicality.audit import AuditReport, Leakage
from typicality.client import Client
from typicality.errors import *  # noqa: F403
from typicality.index import Index, IndexInfo
from typicality.index.placement import Placement
from typicality.local import audit_index, build, extend, fetch, place
from typicality.request.build_params import BuildParams
from typicality.request.options import BuildOptions, ExtendOptions, PlaceOptions
from typicality.request.read_options import ReadOptions
from typicality.samplers import *  # noqa: F403
from typicality.variance.bounds import lipschitz_bounds, smoothness_bounds
from typicality.variance.pairing import opposite_pairs

__version__ = "0.1.0"

__all__ = ["BuildParams", "Client", "Index", "Placement", "ReadOptions", "build", "extend", "fetch", "place"]
__all__ += ["AuditReport", "Leakage", "audit_index"]
__all__ += ["lipschitz_bounds", "opposite_pairs", "smoothness_bounds"]
__all__ += ["BuildOptions", "ExtendOptions", "IndexInfo", "PlaceOptions"]
__all__ += errors.__all__
__all__ += samplers.__all__
