"""Teach an open language model to think before it answers."""
