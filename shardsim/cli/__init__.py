"""The `shardsim` command: one module per command, each importing what is slow only when it runs."""

from shardsim.cli.app import main

__all__ = ["main"]
