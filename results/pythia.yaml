# Four sizes of one family, on the same pairs. Give the text with --set pairs.corpus=FILE.
dtype: float32
bos: false
prompt: {typeable: true}  # so that a witness is the same prompt when it is typed into another model
pairs: {states: 100, lengths: [8]}
budget: 52000
audit: 0.75  # a quarter would audit only a handful of the pairs
vary:
  model:
    - EleutherAI/pythia-14m
    - EleutherAI/pythia-70m
    - EleutherAI/pythia-160m
    - EleutherAI/pythia-410m
