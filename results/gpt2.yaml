# All the authors' GPT-2 ground-truth rows, under the paper's rules. Give their table with --pairs.
model: openai-community/gpt2
dtype: float32
bos: false
prompt: {placement: before, typeable: false, forbid_special: false}
min_margin: 0.0001  # any win counts, as in the paper
budget: 90000
audit: 0.1  # enough for a sample, on this many rows
