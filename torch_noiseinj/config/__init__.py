"""The keys of a run, each declared once. Nothing here imports torch."""
