data: store
split: null
compute:
  launcher: direct
  device: cpu
  threads: 1
pretrain:
  steps: 2
  batch_size: 4
output: per-unit
model:
  preset: tiny
  width: 4
  state: 2
  bottleneck: 2
  regions: 4
  components: 4
finetune:
  joint:
    target: group
    epochs: 2
    checkpoint_every: 1
    batch_size: 4
    controls: true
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
