"""Prunable units: their costs, gates, the selector and slicing."""
