# GPT-2 on a laptop: targets evenly spaced in the model's ranking.
model: openai-community/gpt2
bos: false
prompt: {placement: before, typeable: false, forbid_special: false}
min_margin: 0.0001  # any win counts, as in the paper
pairs:
  dataset: {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: validation}
  states: 5
  targets: ranks
  per_state: 16
