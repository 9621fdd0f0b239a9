data: store
split: null
compute:
  launcher: direct
  device: cpu
  threads: 1
pretrain:
  steps: 2
  batch_size: 4
output: default
model:
  preset: tiny
  width: 4
  state: 2
  sources: 3
  graph_width: 2
finetune:
  frozen:
    target: group
    epochs: 2
    checkpoint_every: 1
    batch_size: 4
    mode: frozen
  encodings:
    target: group
    epochs: 2
    checkpoint_every: 1
    batch_size: 4
    mode: probe
  fst:
    target: group
    epochs: 2
    checkpoint_every: 1
    batch_size: 4
    model: fst-mamba
    fst:
      depths:
      - 2
      widths:
      - 4
      steps:
      - 2
      state: 2
