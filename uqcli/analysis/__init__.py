"""A `plan_*` function per scoring command, from a source to a report."""
