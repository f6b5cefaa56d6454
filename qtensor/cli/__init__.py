"""The `qtensor` command."""

from qtensor.cli.commands import main

__all__ = ["main"]
