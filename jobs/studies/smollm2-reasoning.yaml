# Does reasoning make a model harder to steer? The same wrong choices, at once and after 48 tokens.
# The questions are model-written.
model: HuggingFaceTB/SmolLM2-360M-Instruct
pairs: {file: ../exam-questions.jsonl, targets: wrong}
prompt:
  placement: chat_after
  prefill: Let's think step by step.
  forbid_text: true
goal:
  reasoning: {tokens: 48, then: "\n\nSo the answer is option"}
budget: 40000
audit: 0
runtime: {batch_tokens: 4096}  # decoding is slow in small batches
vary:
  goal.reasoning.tokens: [0, 48]
