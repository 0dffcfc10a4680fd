"""The column specs and read settings that new rows inherit from their base index."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from typicality.core.strings import is_text
from typicality.errors import InputError
from typicality.index import Index
from typicality.request.build_request import BuildRequest
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.metadata import INPUT_VERSION, ReadSettings, get_layout_options, parse_specs
from typicality_service.inputs.tables.spec import ColumnSpec


@dataclass(frozen=True)
class BaseSchema:
    """How the base index's rows were read. The default instance is for a request without a base.

    Attributes:
        specs: The fitted spec of each feature column.
        settings: The recorded read settings.
        is_plain_array: Whether there is a base whose rows were numeric arrays, and so have no `specs`.
        has_text_ids: Whether the ids are strings.
        has_numeric_text_labels: Whether the labels are strings that include numbers, as "1", "2" and "3+" do.
        has_only_numeric_labels: Whether all those strings are numbers, as "01" and "1" are.
        label_names: The names of the labels, if they have any.
        is_multilabel: Whether the task is "multilabel".
        input_version: The base's `info["input"]["version"]`.
    """

    specs: Sequence[ColumnSpec] = ()
    settings: ReadSettings = field(default_factory=ReadSettings)
    is_plain_array: bool = False
    has_text_ids: bool = False
    has_numeric_text_labels: bool = False
    has_only_numeric_labels: bool = False
    label_names: Sequence[str] = ()
    is_multilabel: bool = False
    input_version: int = INPUT_VERSION

    @classmethod
    def from_index(cls, index: Index) -> Self:
        specs = parse_specs(index.info["input"])
        settings = ReadSettings.from_json(index.info["input"].get("read", {}))
        label_names = index.info.get("label_names", ())
        are_numbers = [] if settings.has_class_codes else list(map(_is_decimal_number, label_names))
        return cls(
            specs,
            settings,
            is_plain_array=not specs,
            has_text_ids=index.ids is not None and is_text(index.ids),
            has_numeric_text_labels=any(are_numbers),
            has_only_numeric_labels=all(are_numbers),
            label_names=label_names,
            is_multilabel=index.task == "multilabel",
            input_version=index.info["input"].get("version", 1),
        )

    def get_first_spec(self, default: ColumnSpec) -> ColumnSpec:
        """Return the base's spec for an input that is encoded as a single column, or else `default`."""
        return self.specs[0] if self.specs else default


def inherit_key_columns(request: BuildRequest, label_name: str | None, id_name: str | None) -> BuildRequest:
    """Return `request` with the base's column names as defaults for `labels` and `ids`, unless it places."""
    if not request.append:
        return request
    return replace(
        request,
        labels=label_name if request.labels is None else request.labels,
        ids=id_name if request.ids is None else request.ids,
    )


def get_key_columns(request: BuildRequest) -> list[str]:
    """Return those of `request.labels` and `request.ids` that are column names."""
    return [name for name in (request.labels, request.ids) if isinstance(name, str)]


def read_with_inherited_layout[T](
    read_file: Callable[[ReadOptions], T], request: BuildRequest, base: BaseSchema
) -> T:
    """Call `read_file` with the base's layout options as defaults.

    The new file may have another layout, and an inherited `footer` or `skip` would then drop rows. So the
    file is also read without them, and InputError is raised if both reads succeed with different results.
    """
    options = request.read
    # In a file with a single column, the decimal mark decides whether 19,5 is one cell or two.
    if len(base.specs) == 1 and not get_key_columns(request):
        options = replace(options, decimal=options.decimal or base.settings.decimal)
    base_layout = get_layout_options(base.settings.layout)
    inherited = {name: value for name, value in base_layout.items() if getattr(options, name) is None}
    if not inherited:
        return read_file(options)
    try:
        inherited_result = read_file(replace(options, **inherited))
    except InputError:
        with suppress(InputError):
            return read_file(options)
        raise
    try:
        detected_result = read_file(options)
    except InputError:
        return inherited_result
    if detected_result != inherited_result:
        assignments = ", ".join(f"{name}={value!r}" for name, value in inherited.items())
        parameters = ", ".join(f"{name}=" for name in inherited)
        raise InputError(
            f"the index was built with {assignments}, and the new file gives different rows with and without "
            f"that; pass {parameters} for the new file"
        )
    return inherited_result


def _is_decimal_number(text: str) -> bool:
    return text.lstrip("+-").replace(".", "", 1).isdecimal()
