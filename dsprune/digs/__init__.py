"""DIGS: gates learned while distilling."""
