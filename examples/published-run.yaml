# The schedule of the published DIGS run: 33%, with 114B tokens of pruning and 20B of recovery. See docs/clusters.md.
method: digs
sparsity: 0.33
tokens: 134B
seq_len: 2048
own_text: 0
checkpoint_every: 30m
train:
  lr: 1.0e-4
digs:
  prune_share: 0.851
  gate_lr: 1.0e-2
  initial_logit: 5
  noise: 1
