"""CoCurve: pruning by curvature, with no training."""
