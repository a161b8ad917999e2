"""Speed, memory and learning, measured side by side. Run them from the checkout: ``python -m benchmarks``."""
