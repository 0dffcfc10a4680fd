"""Type aliases that the client and the service share."""

from typing import Any

from numpy.typing import NDArray

# An array of any dtype and shape.
Array = NDArray[Any]
