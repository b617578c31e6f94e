"""A run's output folder: its lock, its inputs and its checkpoints."""
