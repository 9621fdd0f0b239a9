data: store
output: run
split: null
model:
  preset: tiny
  width: 4
  sources: 3
  graph_width: 2
  state: 2
compute:
  launcher: direct
  device: cpu
  threads: 1
pretrain:
  steps: 4
  batch_size: 4
  checkpoint_every: 2
finetune:
  brainmamba:
    target: group
    epochs: 2
  fst-mamba:
    target: group
    epochs: 2
    model: fst-mamba
    fst:
      depths:
      - 2
      widths:
      - 4
      steps:
      - 2
      state: 2
