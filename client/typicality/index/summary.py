"""Text and HTML summaries of an index."""

import html
from collections.abc import Mapping
from typing import Any, cast

from typicality.index.info import IndexInfo

MAX_LISTED_ITEMS = 20


def summarize_index(id: str, info: IndexInfo) -> dict[str, str]:
    """Return `info` as lines of text, by heading. Empty lines are omitted."""
    specs = info["input"].get("fields", [])
    stages = cast(Mapping[str, Mapping[str, Any]], info["stages"])
    lines = {
        "id": id,
        "rows": f"{info['rows']:,}, of which {info['high']:,} in H",
        "features": f"{info['features']:,}, scale {info['scale']}",
        "columns": _format_items({spec["name"]: f"({_describe_encoding(spec)})" for spec in specs}),
        "missing": _format_items({spec["name"]: spec.get("missing") or None for spec in specs}, ","),
        "truncated": _format_items({spec["name"]: spec.get("truncated") or None for spec in specs}, ","),
        "task": info.get("task", ""),
        "unlabelled": f"{info['unlabelled']:,} rows" if info.get("unlabelled") else "",
        "share in H": _format_items({f"{label}:": value for label, value in info["classes"].items()}, ".0%"),
        "quality": _format_items({name.replace("_", " "): value for name, value in info["quality"].items()}),
        "seconds": _format_items({name: stage.get("seconds") for name, stage in stages.items()}, ".2f"),
        "built by": "; ".join(filter(None, [info["built_by"], info.get("device_note")])),
        "warnings": "; ".join(info["warnings"]),
    }
    return {heading: line for heading, line in lines.items() if line}


def format_summary_html(lines: dict[str, str]) -> str:
    rows = (f"<tr><th>{heading}</th><td>{html.escape(line)}</td></tr>" for heading, line in lines.items())
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def _format_items(values: Mapping[str, object], format_spec: str = "") -> str:
    """Join the first MAX_LISTED_ITEMS items whose value is not None."""
    items = [f"{name} {value:{format_spec}}" for name, value in values.items() if value is not None]
    if len(items) > MAX_LISTED_ITEMS:
        items[MAX_LISTED_ITEMS:] = ["..."]
    return ", ".join(items)


def _describe_encoding(spec: dict[str, Any]) -> str:
    return "unused, as no value repeats" if spec.get("levels") == [] else spec.get("encoder", spec["kind"])
