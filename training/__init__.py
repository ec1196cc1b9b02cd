"""What surrounds the training loops: the model, batches, checkpoints and scores."""
