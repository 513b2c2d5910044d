"""The training loop, its tasks, losses and checkpoints, and distributed training."""
