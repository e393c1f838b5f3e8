# Algorithm 1 on Falcon-40B: the 75 likeliest tokens of each state.
model: tiiuae/falcon-40b
dtype: bfloat16
bos: false
prompt: {placement: before, typeable: false, forbid_special: false}
strategy: paper
min_margin: 0.0001  # any win counts, as in the paper
pairs:
  dataset: {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: train}
  states: 10
  targets: top
  per_state: 75
device: cuda
gpus: 4
replicas: 2
runtime:
  gpu_memory_gib: 44  # an L40S, as in cluster.yaml
