# Algorithm 1 on Falcon-40B: targets evenly spaced in the model's ranking.
# The paper ran this experiment on Falcon-7B alone.
model: tiiuae/falcon-40b
dtype: bfloat16
bos: false
prompt: {placement: before, typeable: false, forbid_special: false}
strategy: paper
min_margin: 0.0001  # any win counts, as in the paper
pairs:
  dataset: {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: train}
  states: 20
  targets: ranks
  per_state: 32
device: cuda
gpus: 4
replicas: 2
runtime:
  gpu_memory_gib: 44  # an L40S, as in cluster.yaml
