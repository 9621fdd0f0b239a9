# BrainMamba on MPI-EEG: 62 channels.
# We do not have this data set, so the paper's scores are not reproduced. README.md lists the ablations.
data: stores/mpi-eeg  # with the column age_group (young or elderly)
output: runs/mpi-eeg
split: {group: subject, folds: 5, test: 0}
model: {preset: paper}
pretrain: {steps: 5000, batch_size: 64, weight_decay: 0.05}
finetune:
  elderly: {target: age_group, positive: elderly, batch_size: 64}
  units-1: {task: unit-anomaly, corrupt: 0.01, batch_size: 64}
  units-5: {task: unit-anomaly, corrupt: 0.05, batch_size: 64}
