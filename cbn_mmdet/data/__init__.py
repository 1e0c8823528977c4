"""Dataset directories: finding, validating and splitting their annotations. Nothing here imports mmdet."""
