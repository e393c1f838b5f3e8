"""Whether a prompt's text gives its target away."""

from collections.abc import Iterator, Sequence

_STEM = 4  # letters
_SHORT = 2  # letters or digits, which many longer words hold by chance
BROKEN = "\ufffd"
"""What every piece of a character decodes to, so that its text tells nothing."""


def spells(prompt: str, targets: Sequence[str], shares_a_token: bool = False) -> bool:
    """Whether the prompt holds a target or its stem, case and outer space aside.

    For a target with a broken character, sharing a token with it is what counts.
    """
    if shares_a_token and any(BROKEN in target for target in targets):
        return True
    text = prompt.casefold()
    return any(next(find_spellings(text, target), None) is not None for target in targets)


def find_spellings(text: str, target: str) -> Iterator[int]:
    """Where a text, whose case is folded already, spells the target."""
    word = target.strip().casefold() or target
    if not word or BROKEN in word:
        return
    is_short = len(word) <= _SHORT and all(map(is_word_character, word))
    stem, start = word[:_STEM] if word[:_STEM].isalpha() else word, -1
    while (start := text.find(stem, start + 1)) >= 0:
        before, after = text[start - 1 : start], text[start + len(word) : start + len(word) + 1]
        if word == " ":  # not the space that starts a word
            counts = not after.strip("\0").strip()
        elif is_short:
            counts = not (is_word_character(before) or is_word_character(after))
        else:
            counts = text.startswith(word, start) or not is_word_character(before)
        if counts:
            yield start


def is_word_character(character: str) -> bool:
    """A digit, or a letter that has case. Most scripts without case put no space between words."""
    return character.lower() != character.upper() or character.isdigit()
