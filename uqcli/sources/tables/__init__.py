"""Model outputs and their annotations in the columns of a table."""
