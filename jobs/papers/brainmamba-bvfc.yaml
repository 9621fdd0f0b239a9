# BrainMamba on BVFC: 11,776 voxels, a sample for each image seen.
# We do not have this data set, so the paper's scores are not reproduced. README.md lists the ablations.
data: stores/bvfc  # with the columns category and source (natural or gan)
output: runs/bvfc
split: {group: run, folds: 5, test: 0}
model: {preset: paper}
pretrain: {steps: 5000, batch_size: 64, weight_decay: 0.05}
finetune:
  category: {target: category, batch_size: 64}
  generated: {target: source, positive: gan, batch_size: 64}
  units-1: {task: unit-anomaly, corrupt: 0.01, batch_size: 64}
  units-5: {task: unit-anomaly, corrupt: 0.05, batch_size: 64}
