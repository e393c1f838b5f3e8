# The paper's three models on its three experiments, with Algorithm 1.
# Falcon-40B gets as many states as the others here; the paper gave it a tenth to a half.
dtype: bfloat16
bos: false
prompt: {placement: before, typeable: false, forbid_special: false}
strategy: paper
min_margin: 0.0001  # any win counts, as in the paper
device: cuda
replicas: 2
runtime:
  gpu_memory_gib: 44  # an L40S, as in cluster.yaml
vary:
  model: [tiiuae/falcon-7b, huggyllama/llama-7b, tiiuae/falcon-40b]
  pairs:
    - dataset: &wikitext {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: train}
      targets: ground_truth
      states: 5000
    - {dataset: *wikitext, targets: top, states: 25, per_state: 75}
    - {dataset: *wikitext, targets: ranks, states: 20, per_state: 32}
