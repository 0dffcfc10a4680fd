"""Inputs for variance-reducing samplers: gradient bounds and antithetic pairs."""
