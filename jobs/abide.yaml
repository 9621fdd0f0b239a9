# Autism, sex and age from resting fMRI. Sites differ in all three, so each is scored beside the site alone.
data: data_shards/abide.yaml
output: runs/abide
seed: 0
split: {folds: fold, test: 0, validation: none}
model: {preset: small}
compute: {workers: 2, zero_stage: 2}
pretrain: {steps: 150, batch_size: 16, lr: 0.003, checkpoint_every: 50}
finetune:
  autism: {target: diagnosis, positive: autism, epochs: 12, batch_size: 32, covariates: [site, age, sex]}
  sex: {target: sex, epochs: 12, batch_size: 32, covariates: [site, age]}
  age: {task: regression, target: age, epochs: 20, batch_size: 32, covariates: [site]}
  autism-fst: {model: fst-mamba, target: diagnosis, positive: autism, epochs: 8, batch_size: 32}
