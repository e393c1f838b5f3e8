"""What a person runs: the command line, and job files that can be run by name."""
