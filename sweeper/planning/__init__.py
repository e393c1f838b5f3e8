"""A job checked against its model and its pairs, before any weights are loaded."""
