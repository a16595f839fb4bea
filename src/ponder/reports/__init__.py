"""A run, or several, as one HTML file. `wording` serves the terminal too, and imports no plotting library."""
