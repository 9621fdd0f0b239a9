# Autism from resting fMRI, by both models.
data: data_shards/abide.yaml
output: runs/abide
seed: 0
split: {folds: fold, test: 0}
model: {preset: small}
compute: {workers: 2, zero_stage: 2}
pretrain: {steps: 200, batch_size: 16, lr: 0.001, checkpoint_every: 50}
finetune:
  autism: {model: brainmamba, task: classification, target: diagnosis, positive: autism, epochs: 6}
  autism-fst: {model: fst-mamba, task: classification, target: diagnosis, positive: autism, epochs: 6}
