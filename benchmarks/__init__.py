"""Speed and memory measurements. Run ``python -m benchmarks --help`` in the checkout."""
