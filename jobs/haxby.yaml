# Decodes the object category of each block. There is one subject, so runs are the groups.
data: data_shards/haxby.yaml
output: runs/haxby
seed: 0
split: {group: run, folds: fold, test: 0, validation: none}
model: {preset: small}
compute: {workers: 2, zero_stage: 2}
pretrain: {steps: 150, batch_size: 16, lr: 0.003, checkpoint_every: 50}
finetune:
  category: {model: brainmamba, task: classification, target: trial_type, epochs: 40}
  dynamics: {model: fst-mamba, task: classification, target: trial_type, epochs: 20}
