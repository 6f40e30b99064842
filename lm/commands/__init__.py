"""The `lm` subcommands. Each module has `add_arguments(parser)` and `run(args)`, and imports lazily."""
