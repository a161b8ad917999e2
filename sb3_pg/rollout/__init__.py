"""The env loop, its stop conditions, and the adapter for SB3's callbacks."""
