"""The three algorithms. ``base.py`` shows one update from top to bottom."""
