"""Column selection and type inference for tables."""
