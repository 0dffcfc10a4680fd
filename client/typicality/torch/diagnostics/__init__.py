"""Per-row gradients, and the measurement and comparison of samplers."""
