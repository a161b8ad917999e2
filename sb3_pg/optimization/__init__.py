"""From advantages to new weights: sample weights, the update, its transaction, and the adaptive components."""
