# GPT-2 on a laptop: the corpus's own next token.
model: openai-community/gpt2
pairs:
  dataset: {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: validation}
  states: 200
