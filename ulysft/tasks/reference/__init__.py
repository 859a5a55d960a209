"""Scores the data with a reference model, for the tasks that compare with one. Read `scoring` first.

Unlike the rest of `tasks`, this package drives a run. It is imported only when a task's hook is called.
"""
