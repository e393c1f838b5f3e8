# GPT-2 on a laptop: targets evenly spaced in the model's ranking.
model: openai-community/gpt2
pairs:
  dataset: {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: validation}
  states: 5
  targets: ranks
  per_state: 16
