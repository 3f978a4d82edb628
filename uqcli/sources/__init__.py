"""Model outputs in files or arrays, as (members, rows, classes) values that are read in blocks."""
