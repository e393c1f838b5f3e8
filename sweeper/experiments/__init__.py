"""The kinds of run, one to a file.

To add one, subclass `base.Experiment` and give it to `base.run_experiment` with any executor. A kind
that stores its work also needs a line in `store/kinds.py`. tests/integration/test_new_kind.py has a
whole example.
"""
