"""vLLM for bulk scoring and for decoding, with torch on the same weights for all else."""
