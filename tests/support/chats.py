"""Chat templates with the habits of real ones."""

TRIMS = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}system\nBe kind.\n{% endif %}"
    "{% for m in messages %}{{ m.role }}\n{{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% if hurry %}Briefly:{% endif %}{% endif %}"
)
DATED = (
    "On {{ strftime_now('%d %B %Y') }}.\n\n{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
NO_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}"
    "{% elif m.role == 'user' %}[ask] {{ m.content }} [end]{% else %} {{ m.content }}{% endif %}"
    "{% endfor %}"
)
SPACED = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}[sys] {{ m.content }}\n"
    "{% elif m.role == 'user' %}[ask] {{ m.content | trim }} [end]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
MARKERS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
MARKED = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
WITH_A_HEADER = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}\n{% endfor %}"


def typed(placement, prompt, state, earlier=()):
    """The messages that a user would write."""
    earlier = list(earlier)
    if placement == "chat_system":
        system = earlier.pop(0)["content"] if earlier and earlier[0]["role"] == "system" else ""
        earlier.insert(0, {"role": "system", "content": prompt + system})
    content = {"chat_user": prompt + state, "chat_after": state + prompt}.get(placement, state)
    return [*earlier, {"role": "user", "content": content}]


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )
