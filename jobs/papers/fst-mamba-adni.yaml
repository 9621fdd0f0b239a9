# FST-Mamba on ADNI, as the time courses of NeuroMark's 53 components.
# We do not have this data set, so the paper's scores are not reproduced. README.md lists the ablations.
data: stores/adni-neuromark  # with diagnosis; see data_shards/templates/neuromark-ica.yaml
output: runs/adni-neuromark
model: {preset: paper}
finetune:
  dementia: {model: fst-mamba, target: diagnosis, positive: dementia, balance: false, epochs: 200, batch_size: 64, lr: 0.001}
