"""Distillation: the loss, the training step and checkpoints."""
