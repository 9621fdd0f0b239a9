# FST-Mamba on the UK Biobank, as the time courses of NeuroMark's 53 components.
# We do not have this data set, so the paper's scores are not reproduced. README.md lists the ablations.
data: stores/ukb-neuromark  # with sex and fluid_intelligence; see data_shards/templates/neuromark-ica.yaml
output: runs/ukb-neuromark
model: {preset: paper}
finetune:
  sex: {model: fst-mamba, target: sex, balance: false, epochs: 200, batch_size: 64, lr: 0.001}
  fluid: {model: fst-mamba, task: regression, target: fluid_intelligence, epochs: 200, batch_size: 64, lr: 0.001}
