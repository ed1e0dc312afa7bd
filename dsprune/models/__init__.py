"""Model families, their shapes, and reading their folders."""
