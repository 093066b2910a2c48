"""A run: its plan, its trials and its predictions, and the ways in from Python."""
