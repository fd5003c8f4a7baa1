"""The measurements behind paper.py. Each `run` prints its figures and adds them to a record."""
