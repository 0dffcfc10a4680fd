"""Cases that audit an index, and that review it through each interface."""

import itertools
from contextlib import contextmanager
from functools import cache, partial

import numpy as np

import typicality
from benchmarks.features.cases import generate_rows, generate_texts, make_rng
from browser import open_page
from processes import Service, run_command


def generate_dirty_dataset(row_count, has_texts=False):
    """Return rows of which a tenth are duplicates, and ten classes' labels of which a tenth are random."""
    rng = make_rng(row_count)
    vectors = generate_rows(row_count)
    source_rows = np.where(rng.random(row_count) < 0.1, rng.integers(100, size=row_count), range(row_count))
    labels = vectors[source_rows, :10].argmax(1)
    labels = np.where(rng.random(row_count) < 0.1, rng.integers(10, size=row_count), labels)
    if has_texts:
        return np.array(generate_texts(row_count), object)[source_rows].tolist(), labels
    return vectors[source_rows], labels


@cache
def build_dirty_index(row_count, has_texts, store):
    data, labels = generate_dirty_dataset(row_count, has_texts)
    options = {"encoder": "tfidf"} if has_texts else {}
    return typicality.build(data, labels, store=store, embedding="none", **options), data


def make_audit_case(operation, has_texts=False):
    """Make a case that times `operation(audit, index, data, directory)`. `audit` audits the index."""

    def prepare_call(row_count, directory):
        store = directory.parent / "store"
        index, data = build_dirty_index(row_count, has_texts, store)
        index = typicality.fetch(index.id, store=store)  # a new object, with nothing computed yet
        return partial(operation, partial(typicality.audit_index, index, store=store), index, data, directory)

    return prepare_call


def audit_without_test_data(audit, *_):
    audit().get_rates()


def audit_with_test_data(audit, index, data, _):
    audit(test_data=data[: len(index) // 10]).get_rates()


AUDIT_CASES = {
    "vectors": make_audit_case(audit_without_test_data),
    "vectors, with test rows": make_audit_case(audit_with_test_data),
    "texts": make_audit_case(audit_without_test_data, has_texts=True),
    "texts, with test rows": make_audit_case(audit_with_test_data, has_texts=True),
    "vectors, and export": make_audit_case(
        lambda audit, _, __, directory: audit().export_findings(directory / "findings.csv")
    ),
    "vectors, and the kept index": make_audit_case(lambda audit, *_: audit().kept_index),
}


@contextmanager
def open_review_cases(directory):
    """Start a service and a browser, and yield cases that each work on an index that nothing has cached."""
    gammas = itertools.count(0.2, 0.001)  # a new gamma gives a new index from the cached stages
    with (
        Service(directory / "store") as service,
        service.client(cache=directory / "cache") as client,
        open_page() as page,
    ):

        def make_review_case(operation):
            def prepare_call(row_count, _):
                data, labels = generate_dirty_dataset(row_count)
                ids = np.char.add("k", np.arange(row_count).astype(str))
                job = client.submit(data, labels, ids=ids, quality="fast", gamma=next(gammas))
                return partial(operation, client.wait(job)["index"])

            return prepare_call

        def make_route_case(route):
            return make_review_case(
                lambda index_id: service.http.get(f"/v1/indexes/{index_id}/{route}").raise_for_status()
            )

        def list_findings_in_page(index_id):
            page.goto("about:blank")
            page.goto(f"{service.url}/#{index_id}")
            page.wait_for_selector("#rows [data-row]", timeout=0)

        yield {
            "audit: Python": make_review_case(
                lambda index_id: client.audit_index(client.index(index_id)).get_rates()
            ),
            "audit: REST": make_route_case("audit"),
            "audit: the command": make_review_case(
                lambda index_id: run_command("audit", index_id, "--server", service.url, check=True)
            ),
            "audit: the page, until listed": make_review_case(list_findings_in_page),
            "search: REST": make_route_case("selection?search=k1"),
            "lasso: REST": make_route_case("selection?polygon=-30,-30,30,-30,40,0,30,30,-30,30"),
            "export: REST": make_route_case("export"),
        }
