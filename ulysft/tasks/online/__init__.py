"""Online GRPO, in which each step samples and scores its own rollouts. Read `rollouts` first.

Unlike the rest of `tasks`, this package drives a run. It is imported only when a task's hook is called.
"""
