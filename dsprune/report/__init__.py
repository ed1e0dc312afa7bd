"""Measuring a pruned model and describing a run."""
