"""The `uq` command: one thin module per subcommand."""
