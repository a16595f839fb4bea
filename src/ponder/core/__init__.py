"""Records, settings and the run folder. Nothing here imports torch."""
