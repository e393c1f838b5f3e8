"""Running tasks on a model: the stages of work, and the executors that work through them."""
