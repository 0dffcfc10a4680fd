"""The types of the flags that several commands share."""

from typing import Annotated

from cyclopts import Parameter

# A boolean flag without a --no- form.
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
StoreFlag = Annotated[
    str | None, Parameter(help="The store's directory or s3:// URL. Defaults to TYPICALITY_STORE.")
]
