"""Cases that build an index of one Parquet file, and retrieve the result, through each interface."""

from contextlib import contextmanager
from functools import partial

import pyarrow.parquet as pq

import typicality
from benchmarks.features.cases import generate_table
from browser import open_page
from processes import Service, run_command, wait_until


def make_interface_case(build, skipped_row_count):
    """Make a case that times `build(path, store)`, on a table without its first `skipped_row_count` rows."""

    def prepare_call(row_count, directory):
        path = directory / "t.parquet"
        pq.write_table(generate_table(row_count)[skipped_row_count:], path)
        return partial(build, path, directory / "store")

    return prepare_call


@contextmanager
def open_interface_cases(directory):
    """Start a service and a browser, and yield the cases by name."""
    with (
        Service(directory / "service-store") as service,
        service.client(cache=directory) as client,
        open_page() as page,
    ):
        wait_until(lambda: service.get_log_records("worker warm"))

        def build_with_page(path, _):
            page.goto(service.url)
            page.set_input_files("[name=file]", path)
            page.click("text=Build index")
            page.wait_for_selector("#map[data-drawn]", timeout=0)

        builders = {
            "Python": lambda path, store: typicality.build(path, store=store),
            "REST": lambda path, _: client.build(path),
            "the command": lambda path, store: run_command("build", path, "--store", store, check=True),
            "the command, on a service": lambda path, _: run_command(
                "build", path, "--server", service.url, check=True
            ),
            "the page, until drawn": build_with_page,
        }
        # Each case skips a different number of rows, so that none finds another's index in the store.
        yield {name: make_interface_case(build, i) for i, (name, build) in enumerate(builders.items())}
