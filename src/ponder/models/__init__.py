"""Loading a model, prompting it, and running it over packed sequences."""
