"""The studies of docs/results.md."""
