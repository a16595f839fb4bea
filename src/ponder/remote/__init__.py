"""Models behind an OpenAI-compatible server."""

from ponder.remote.connect import connect

__all__ = ["connect"]
