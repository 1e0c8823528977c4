"""Using a trained detector: prediction, visualization and export."""
