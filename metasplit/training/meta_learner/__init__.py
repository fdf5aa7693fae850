"""`MetaLearner`: meta-gradients for a user's own module, loss and training loop. Start at `learner.py`."""
