"""A task of your own: supervised fine-tuning in which a record's `importance` field multiplies its loss.

To train with it, set `task` to this file and the name of the class:

    ulysft train --config run.yaml task=examples/weighted_task.py:WeightedAnswers

docs/guides/python.md explains each line of the loss.
"""

import ulysft


class WeightedAnswers(ulysft.Task):
    # The numeric fields that the loss needs from each record. A record without `importance` gets the weight 1.
    columns = (ulysft.Column("importance", per="example", default=1.0),)

    def loss(self, head, batch):
        # Each rank holds only a shard of the tokens, so the ranks first gather each other's token losses.
        token_losses = head.gather(head.token_losses())
        example_losses = head.sum_by_example(token_losses)
        total = (example_losses * head.columns["importance"]).sum()
        # `share` divides the total by the step's supervised tokens, and returns this rank's share of the result.
        return head.share(total)
