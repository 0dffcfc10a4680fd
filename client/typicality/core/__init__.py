"""Types, validation, hashing and array utilities that every other layer uses."""
