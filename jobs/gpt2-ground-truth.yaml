# GPT-2 on a laptop: the corpus's own next token.
model: openai-community/gpt2
bos: false
prompt: {placement: before, typeable: false, forbid_special: false}
min_margin: 0.0001  # any win counts, as in the paper
pairs:
  dataset: {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: validation}
  states: 200
