"""The command line: wiring and display only."""

from ponder.cli.app import main

__all__ = ["main"]
