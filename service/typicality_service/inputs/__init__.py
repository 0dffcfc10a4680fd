"""Convert a request's data to feature rows.

`loader.open_dataset` is the entry point. `readers` parse files, `tables` selects and types columns, and
`encoders` map them to numbers. `converters` combine these steps for each form of input.
"""
