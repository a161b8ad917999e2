"""The compiled backend: unmodified MLP policies through Numba, on the policy's own weights."""
