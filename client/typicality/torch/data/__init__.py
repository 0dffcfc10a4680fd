"""`Loader`, its batch weights and its dataset validation."""
