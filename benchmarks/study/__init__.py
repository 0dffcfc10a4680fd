"""Which sampler reaches a held-out loss in the fewest steps. See docs/study.md."""
