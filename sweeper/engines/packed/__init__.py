"""The fast path: a batch as one row of tokens, with no padding and no repeated beginnings."""
