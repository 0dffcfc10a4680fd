"""A result does not depend on the store's existing contents."""

import itertools

import numpy as np
import pandas as pd

import typicality
from typicality_service.kernels.cpu.backend import CpuKernels

ROW_COUNT = 40


def write_inputs(directory, rng):
    """Inputs that have equal features, or equal index arrays, but are read or scaled differently."""
    values = rng.integers(1, 256, size=(ROW_COUNT, 2)).astype(float)
    labels = np.arange(ROW_COUNT) % 2
    frame = pd.DataFrame({"a": values[:, 0], "b": values[:, 1], "y": labels})

    def write_csv(name, table, **options):
        table.to_csv(directory / name, index=False, **options)
        return directory / name

    return [
        (values, {"labels": labels}),
        (values / 256, {"labels": labels}),
        (frame, {"labels": "y"}),
        (frame.rename(columns={"a": "b", "b": "a"}), {"labels": "y"}),
        (write_csv("last.csv", frame, header=False), {"labels": 2}),
        (write_csv("first.csv", frame[["y", "a", "b"]], header=False), {"labels": 0}),
        (write_csv("commas.csv", frame, sep=";", decimal=","), {"labels": "y"}),
    ]


def run_operations(store, inputs, params, source, extensions, query):
    """Build, extend and place. Returns each result in a comparable form, and the error if one is raised."""
    results = []
    try:
        index = typicality.build(inputs[source][0], store=store, **inputs[source][1], **params)
        results.append((index.id, index.digest, index.info["input"]))
        for data, options in (inputs[extension] for extension in extensions):
            index = typicality.extend(index, data, store=store, **options)
            results.append((index.id, index.digest, index.info["input"]))
        placement = typicality.place(index, inputs[query][0], store=store)
        results.append((placement.neighbours.tolist(), placement.density.tolist()))
    except typicality.InputError as error:
        results.append(str(error))
    return results


def test_warm_store_gives_same_results_as_empty_store(tmp_path):
    rng = np.random.default_rng(0)
    inputs = write_inputs(tmp_path, rng)
    placement_count = 0
    for step, source in enumerate([*rng.permutation(len(inputs)), *rng.integers(len(inputs), size=3)]):
        params = {"embedding": "none"}
        if step >= len(inputs):
            params |= {"seed": int(rng.integers(2)), "metric": rng.choice(["euclidean", "cosine"])}
        extensions = [0, *rng.choice([source, rng.integers(len(inputs))], size=rng.integers(2))]
        arguments = inputs, params, source, extensions, source
        expected = run_operations(tmp_path / f"empty{step}", *arguments)
        assert run_operations(tmp_path / "warm", *arguments) == expected
        placement_count += not isinstance(expected[-1], str)
    assert placement_count >= 5


def test_equal_content_shares_stages_and_names(tmp_path):
    inputs = write_inputs(tmp_path, np.random.default_rng(0))
    first, *others = (
        typicality.build(data, store=tmp_path / "store", name="shared", embedding="none", **options)
        for data, options in itertools.chain(inputs[:1], inputs[2:])
    )
    assert {index.digest for index in others} == {first.digest}
    assert all(index.info["stages"]["neighbours"]["cached"] for index in others)


def test_extend_uses_the_scaling_of_its_own_base(tmp_path):
    rng = np.random.default_rng(0)
    pixels, new_pixels = (rng.integers(256, size=(count, 8, 8)).astype(np.uint8) for count in (60, 10))
    scaled, raw = (
        typicality.build(data, store=tmp_path, embedding="none") for data in (pixels / 256, pixels)
    )
    assert scaled.digest == raw.digest
    typicality.extend(scaled, new_pixels, store=tmp_path)
    extended = typicality.extend(raw, new_pixels, store=tmp_path)
    placement = typicality.place(extended, np.concatenate([pixels, new_pixels]), store=tmp_path)
    assert placement.neighbours[:, 0].tolist() == list(range(70))


def test_neighbours_key_includes_exact_perplexity_with_landmarks(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuKernels, "landmark_count", 100)
    data = np.random.default_rng(0).normal(size=(250, 3))
    indexes = [typicality.build(data, store=tmp_path, perplexity=value) for value in (29.9, 30)]
    assert len({index.info["stages"]["neighbours"]["key"] for index in indexes}) == 2
