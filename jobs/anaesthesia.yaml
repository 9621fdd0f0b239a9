# The depth of anaesthesia, from 0 to 100, for each 30 s of EEG, in patients whom the model has not seen.
data: data_shards/anaesthesia.yaml
output: runs/anaesthesia
split: {folds: fold, test: 0}
pretrain: {}
finetune:
  depth: {task: regression, target: bis, controls: true}
  depth-context: {task: regression, target: bis, context: 16, causal: true, controls: true}
