"""Tables and corpora in, pairs out."""
