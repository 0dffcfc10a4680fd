"""`AdaptiveSampler` and its feedback queue, loss estimator and planner."""
