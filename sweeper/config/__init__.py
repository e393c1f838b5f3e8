"""What a user asks for: the job's keys, and the files and flags that set them."""
