"""Assembly of an index from the stages' results: the H/L split, the samplers' arrays and `Index.info`."""

import unicodedata
from dataclasses import asdict

import numpy as np

from typicality.core.labels import find_labelled_rows, get_task, pack_text
from typicality.core.strings import is_text, pack_terminated
from typicality.core.types import Array
from typicality.errors import BuildError
from typicality.index import Index
from typicality.index.info import BuildInfo, IndexInfo, InputInfo, QualityInfo, StagesInfo
from typicality.index.partition import partition_rows
from typicality.index.queries import describe_classes
from typicality.index.reference import REFERENCE_ARRAYS
from typicality.index.stratification import compute_sampling_arrays
from typicality.request.build_params import BuildParams
from typicality_service.stages.quality import compute_rank_correlation


def assemble_index(
    index_id: str,
    arrays: dict[str, Array],
    labels: Array | None,
    label_names: list[str] | None,
    ids: Array | None,
    params: BuildParams,
    build_info: BuildInfo,
) -> Index:
    """Create the index from the stages' `arrays`, adding what depends on the labels and on `gamma`."""
    if not all(np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f"):
        raise BuildError("the build produced values that are not finite")
    if ids is not None and ids.dtype == object:
        arrays["ids_utf8"] = pack_terminated(ids)
    elif ids is not None:
        arrays["ids"] = pack_text(ids) if is_text(ids) else ids
    if labels is not None:
        arrays["labels"] = labels
    arrays["high"], arrays["low"] = partition_rows(
        arrays["density"], params.gamma, labels, per_class=params.per_class
    )
    sampling_arrays, stratification_info = compute_sampling_arrays(
        arrays["feature_order"],
        arrays["neighbours"],
        labels,
        {name: arrays[name] for name in REFERENCE_ARRAYS if name in arrays} or None,
    )

    stages = build_info["stages"]
    row_count = len(arrays["density"])
    distinct_count = stages["reduce"]["distinct"]
    info: IndexInfo = {
        "rows": row_count,
        "distinct": distinct_count,
        "high": len(arrays["high"]),
        "scale": stages["reduce"]["scale"],
        "params": asdict(params),
        "quality": _measure_quality(arrays, stages, params),
        "warnings": _collect_warnings(build_info["input"], label_names or [], row_count, distinct_count),
        **build_info,  # type: ignore[typeddict-item]  # mypy expects it to list every optional key
        "stages": stages | {"guide": stratification_info},
        "classes": describe_classes(labels, label_names, arrays["high"]),
    }
    if labels is not None:
        info["task"] = get_task(labels)
        if unlabelled_count := int((~find_labelled_rows(labels)).sum()):
            info["unlabelled"] = unlabelled_count
        if unlabelled_count == row_count:
            info["warnings"].append("every label is missing, so the labels guide nothing")
    if label_names is not None:
        info["label_names"] = label_names
    return Index(index_id, arrays | sampling_arrays, info)


def _measure_quality(arrays: dict[str, Array], stages: StagesInfo, params: BuildParams) -> QualityInfo:
    recall = stages["neighbours"]["recall"]
    if "outer" in stages["neighbours"]:
        recall = min(recall, stages["neighbours"]["outer"]["recall"])
    density_agreement = None
    if params.density == "kde":
        density_agreement = compute_rank_correlation(arrays["density"], arrays["closeness"])
    return {
        "recall": round(recall, 3),
        "kl": stages.get("embed", {}).get("kl"),
        "neighbours_kept": stages.get("embed", {}).get("neighbours_kept"),
        "density_agreement": density_agreement,
    }


def _collect_warnings(
    input_info: InputInfo, label_names: list[str], row_count: int, distinct_count: int
) -> list[str]:
    messages = list(input_info.get("warnings", ()))
    if input_info.get("encoders") and 2 * distinct_count < row_count:
        messages.append(
            f"the {row_count:,} rows collapse into {distinct_count:,} distinct rows after encoding: they may "
            "be duplicates, or differ only in content that the encoder truncates or does not recognize"
        )
    messages += [
        f"the column {spec['name']!r} is not used, because no value repeats; pass it in ids=, text= or "
        "exclude="
        for spec in input_info.get("fields", ())
        if spec.get("levels") == []
    ]
    messages += [
        f"{len(spec['corrupt_rows']):,} images of {spec['name']!r} cannot be read, and their rows have "
        'placeholders; "corrupt_rows" in info["input"]["fields"] lists them'
        for spec in input_info.get("fields", ())
        if "corrupt_rows" in spec
    ]
    similar_labels = _find_similar_labels(label_names)
    if similar_labels:
        first, second = similar_labels
        messages.append(
            f"the labels {first!r} and {second!r} differ only in case, Unicode width or a trailing period, "
            "and are treated as separate classes"
        )
    return messages


def _find_similar_labels(label_names: list[str]) -> tuple[str, str] | None:
    """Return the first two labels that are equal after ignoring case, Unicode width and trailing periods."""
    first_spellings: dict[str, str] = {}
    for name in label_names:
        key = unicodedata.normalize("NFKC", name)
        if len(key) > 1:  # single letters such as "a" and "A" are often distinct classes
            key = key.casefold().rstrip(".")
        if (first_spelling := first_spellings.setdefault(key, name)) != name:
            return first_spelling, name
    return None
