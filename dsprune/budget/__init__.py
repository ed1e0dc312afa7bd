"""`budget`: the c_g with which pruning takes a given number of tokens."""
