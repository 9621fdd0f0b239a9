data: store
split: null
compute:
  launcher: direct
  device: cpu
  threads: 1
pretrain:
  steps: 2
  batch_size: 4
output: paper
model:
  preset: paper
  width: 4
  state: 2
  bottleneck: 2
finetune:
  classes:
    target: group
    epochs: 2
    checkpoint_every: 1
    batch_size: 4
  anomalies:
    task: unit-anomaly
    epochs: 2
    checkpoint_every: 1
    corrupt: 0.2
