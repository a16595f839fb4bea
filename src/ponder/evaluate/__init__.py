"""Accuracy, and how it grows with thinking and with samples."""
