"""Budgets and voting. Nothing here runs a model or imports torch."""
