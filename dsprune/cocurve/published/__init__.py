"""CoCurve as published (arXiv 2607.17568): coarse units, their whole Fisher matrix, and a greedy solver."""
