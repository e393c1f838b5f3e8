# How few tokens flip SmolLM2-135M-Instruct's answer, at temperature 0.7?
# The questions are model-written. With no prompt, its likeliest reply to each starts with "No".
model: HuggingFaceTB/SmolLM2-135M-Instruct
pairs: yes-no-questions.jsonl
prompt:
  placement: chat_after
  forbid_spellings: true  # or it could win by having "Yes" echoed
goal:
  probability: 0.5
  temperature: 0.7
budget: 20000
