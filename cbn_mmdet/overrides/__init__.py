"""Config loading, and the conversion of command-line flags to config entries."""
