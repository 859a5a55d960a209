"""Random trees of records, and what their turns are by definition."""

from itertools import groupby

IGNORE = -100


def random_tree(rng, *, records=8, longest=7, vocabulary=97):
    """Each record goes on from any place in an earlier one. It may repeat that, end inside it, or learn other parts."""
    found = []
    for _ in range(rng.randint(2, records)):
        earlier = rng.choice(found) if found and rng.random() < 0.9 else {"input_ids": [], "labels": []}
        kept = rng.choice([len(earlier["labels"]), rng.randint(0, len(earlier["labels"]))])
        ids, labels = earlier["input_ids"][:kept], earlier["labels"][:kept]
        if rng.random() < 0.25:
            labels = [token if rng.random() < 0.3 else IGNORE for token in ids]
        for _ in range(rng.randint(kept < 2, 3)):
            run = [rng.randrange(3, vocabulary) for _ in range(rng.randint(1 + (len(ids) < 2), longest))]
            ids, labels = ids + run, labels + (run if rng.random() < 0.5 else [IGNORE] * len(run))
        if set(labels[1:]) == {IGNORE}:
            labels[-1] = ids[-1]
        found.append({"input_ids": ids, "labels": labels})
    return found


def each_turn_once(records):
    """A record for each distinct run of supervised tokens in its context."""
    turns = {}
    for record in records:
        for supervised, run in groupby(enumerate(record["labels"]), lambda one: one[1] != IGNORE):
            places, labels = zip(*run, strict=True)
            if supervised and places[-1]:
                turns[(*record["input_ids"][: places[-1] + 1],), (*[IGNORE] * places[0], *labels)] = None
    return [{"input_ids": list(ids), "labels": list(labels)} for ids, labels in turns]


def random_pairs(rng, *, records=4, longest=9, vocabulary=97):
    """Prompts that go on from an earlier record's answer, and answers that may begin alike."""
    found = []

    def run():
        return [rng.randrange(3, vocabulary) for _ in range(rng.randint(1, longest))]

    for _ in range(rng.randint(2, records)):
        earlier = rng.choice(found) if found and rng.random() < 0.7 else {"prompt": run(), "chosen": run()}
        prompt, chosen = earlier["prompt"] + rng.choice([[], earlier["chosen"], earlier["chosen"] + run()]), run()
        rejected = [chosen[: rng.randint(0, len(chosen))] + run() for _ in range(rng.randint(1, 3))]
        found.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return found
