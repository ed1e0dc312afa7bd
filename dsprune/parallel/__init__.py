"""Ranks, ZeRO-3 and what makes a step fast. Applied to a model from outside."""
