"""The containers that every other part shares: batches, observations and the rollout buffer."""
