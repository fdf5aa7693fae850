"""One meta-step, the outer optimiser, and the trainer."""
