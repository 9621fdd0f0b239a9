# BrainMamba on ADHD: 400 parcels of resting fMRI.
# We do not have this data set, so the paper's scores are not reproduced. README.md lists the ablations.
data: stores/adhd  # with the column diagnosis (adhd or control)
output: runs/adhd
split: {group: subject, folds: 5, test: 0}
model: {preset: paper}
pretrain: {steps: 5000, batch_size: 64, weight_decay: 0.05}
finetune:
  adhd: {target: diagnosis, positive: adhd, batch_size: 64}
  units-1: {task: unit-anomaly, corrupt: 0.01, batch_size: 64}
  units-5: {task: unit-anomaly, corrupt: 0.05, batch_size: 64}
