"""The output of a run: console, metrics and curves."""
