# GPT-2 on a laptop: the 75 likeliest tokens of each state.
model: openai-community/gpt2
pairs:
  dataset: {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: validation}
  states: 5
  targets: top
  per_state: 75
