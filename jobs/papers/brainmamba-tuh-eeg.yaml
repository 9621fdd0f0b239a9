# BrainMamba on TUH-EEG: 31 channels.
# We do not have this data set, so the paper's scores are not reproduced. README.md lists the ablations.
data: stores/tuh  # with the column label (seiz or bckg)
output: runs/tuh
split: {group: subject, folds: 5, test: 0}
model: {preset: paper}
pretrain: {steps: 5000, batch_size: 64, weight_decay: 0.05}
finetune:
  seizure: {target: label, positive: seiz, batch_size: 64}
  units-1: {task: unit-anomaly, corrupt: 0.01, batch_size: 64}
  units-5: {task: unit-anomaly, corrupt: 0.05, batch_size: 64}
