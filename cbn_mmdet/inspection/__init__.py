"""The statistics noise of a model on a dataset, and the advice that follows from it."""
