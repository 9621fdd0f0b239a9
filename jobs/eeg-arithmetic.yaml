# Rest or mental arithmetic, for each 4 s window of EEG, in people whom the model has not seen.
data: data_shards/eeg-arithmetic.yaml
output: runs/eeg-arithmetic
seed: 0
split: {folds: fold, test: 0, validation: none}
model: {preset: small}
compute: {workers: 2, zero_stage: 2}
pretrain: {steps: 200, batch_size: 16, lr: 0.003, checkpoint_every: 50}
finetune:
  # A person's windows are much alike, so longer training learns the people and not the task.
  task: {target: task, positive: arithmetic, epochs: 3, batch_size: 32, lr: 0.0003}
