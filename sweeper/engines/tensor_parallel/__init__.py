"""One model sharded over several processes, each with its part of every layer."""
