# BrainMamba on HCP: 1,000 parcels of task fMRI.
# We do not have this data set, so the paper's scores are not reproduced. README.md lists the ablations.
data: stores/hcp  # with HCP's task runs, and its unrestricted and restricted tables
output: runs/hcp
split: {group: Family_ID, folds: 5, test: 0}  # HCP has twins and siblings
model: {preset: paper}
pretrain: {steps: 5000, batch_size: 64, weight_decay: 0.05}
finetune:
  state: {target: task, batch_size: 64}
  age: {target: Age, batch_size: 64}  # HCP's four bands; the paper makes five of equal size
  units-1: {task: unit-anomaly, corrupt: 0.01, batch_size: 64}
  units-5: {task: unit-anomaly, corrupt: 0.05, batch_size: 64}
