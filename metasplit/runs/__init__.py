"""What is stored: the folder of a run, its checkpoints, its results and its TensorBoard events."""
