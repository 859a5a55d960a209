"""A task of your own: supervised fine-tuning in which each record's `importance` field weights its loss.

ulysft train --config run.yaml task=examples/weighted_task.py:WeightedAnswers
"""

import ulysft


class WeightedAnswers(ulysft.Task):
    # The records' fields that the loss needs. A record without this one has the weight 1.
    columns = (ulysft.Column("importance", per="example", default=1.0),)

    def loss(self, head, batch):
        # Each rank holds a slice of the tokens, so the ranks first join their losses.
        token_losses = head.gather(head.token_losses())
        example_losses = head.sum_by_example(token_losses)
        total = (example_losses * head.columns["importance"]).sum()
        # Every rank has computed `total`. This gives the rank its share, divided by the step's supervised tokens.
        return head.share(total)
