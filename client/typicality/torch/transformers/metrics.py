"""Report a sampler's metrics in a trainer's logs."""

from typicality.samplers import Sampler


def add_sampler_metrics(logs: dict[str, float], sampler: Sampler, prefix: str = "sampler") -> None:
    """Add `sampler.get_metrics()` to `logs` if they are a training step's, which have the key "loss"."""
    if "loss" in logs:
        logs.update({f"{prefix}/{name}": value for name, value in sampler.get_metrics().items()})
