# Are larger models easier to steer? Three sizes on a laptop, all on the same words.
pairs:
  dataset: {path: Salesforce/wikitext, name: wikitext-103-raw-v1, split: validation}
  unit: word
  lengths: [6, 12]
  states: 30
budget: 5000
vary:
  model: [EleutherAI/pythia-70m, EleutherAI/pythia-160m, EleutherAI/pythia-410m]
  seed: [0, 1]
