"""The kinds of run, one to a file.

A new kind is an `Experiment` here, and a line in `store/kinds.py` if it stores its work. It then runs
on any executor. To offer it to users, give it a command in `jobs/commands.py` or a method in `api.py`.
"""
