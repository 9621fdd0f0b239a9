# Which of three flickering lights a person looks at, if any, in people whom the model has not seen.
data: data_shards/ssvep.yaml
output: runs/ssvep
split: {folds: fold, test: 0}
pretrain: {}
finetune:
  light: {target: trial_type, controls: true}
