"""The training loop, evaluation, checkpoints, devices and TensorBoard."""
