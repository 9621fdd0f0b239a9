# FST-Mamba on HCP, as the time courses of NeuroMark's 53 components.
# We do not have this data set, so the paper's scores are not reproduced. README.md lists the ablations.
data: stores/hcp-neuromark  # with both of HCP's tables; see data_shards/templates/neuromark-ica.yaml
output: runs/hcp-neuromark
split: {group: Family_ID}  # HCP has twins and siblings
model: {preset: paper}
finetune:
  sex: {model: fst-mamba, target: Gender, balance: false, epochs: 200, batch_size: 64, lr: 0.001}
  age: {model: fst-mamba, task: regression, target: Age_in_Yrs, epochs: 200, batch_size: 64, lr: 0.001}
