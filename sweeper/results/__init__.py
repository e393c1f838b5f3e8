"""Reading a run: its curve, its export, and the authors' tables."""
