"""Log to stderr, with one JSON object per line."""

import logging

from pythonjsonlogger.json import JsonFormatter


def configure_json_logging() -> None:
    handler = logging.StreamHandler()
    renamed_fields = {"levelname": "level", "name": "logger"}
    fields = "%(levelname)s %(name)s %(message)s"
    handler.setFormatter(
        JsonFormatter(fields, rename_fields=renamed_fields, timestamp="time", exc_info_as_array=True)
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("typicality").setLevel(logging.INFO)
    # Dask attaches a handler of its own on import.
    for name in ("distributed", "distributed.client", "tornado", "tornado.application"):
        logger = logging.getLogger(name)
        logger.handlers = []
        logger.propagate = True
        logger.setLevel(logging.WARNING)
