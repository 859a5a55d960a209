#!/usr/bin/env bash
# Runs the whole walk-through: it makes data, tunes SmolLM2-135M with LoRA and then with DPO, and compares the results.
# docs/getting-started/walkthrough.md explains each step. Run it from the folder that holds examples/:
#
#     bash examples/walkthrough.sh
#
# If it is interrupted, run it again. A training run then resumes from its last checkpoint.
set -euo pipefail

# `ulysft generate` and `ulysft needle` never overwrite a file, so this removes the results of an earlier attempt.
rm -f runs/answers/before.jsonl runs/answers/after-sft.jsonl runs/answers/after-dpo.jsonl
rm -f runs/facts/needle/SmolLM2-135M.json runs/facts/needle/best.json

echo "== 1. Make the data"
python examples/build_facts.py --out runs/facts.jsonl --overwrite \
    --documents 36 --held-out 12 --questions 8 --max-tokens 1200
python examples/build_facts.py --out runs/facts-pairs.jsonl --overwrite --pairs \
    --documents 24 --held-out 12 --questions 8 --max-tokens 1200
ulysft inspect --config examples/facts.yaml --limit 1

echo "== 2. Ask the model before training"
ulysft generate --config examples/facts.yaml --max-new-tokens 16 --output runs/answers/before.jsonl

echo "== 3. Fine-tune with LoRA"
ulysft train --config examples/facts.yaml
ulysft generate --config examples/facts.yaml model.name=runs/facts/best --output runs/answers/after-sft.jsonl

echo "== 4. Continue with DPO"
ulysft train --config examples/facts-dpo.yaml
ulysft generate --config examples/facts.yaml model.name=runs/facts-dpo/best --output runs/answers/after-dpo.jsonl

echo "== 5. Compare the results"
if python -c 'import matplotlib' 2>/dev/null; then
    python examples/plot_eval.py runs/answers/before.jsonl runs/answers/after-dpo.jsonl --out runs/facts.png --overwrite
else
    echo "The plot needs matplotlib. Run 'pip install matplotlib', and then the command of step 5."
fi

echo "== 6. Measure retrieval by length and depth"
ulysft needle --config examples/facts.yaml \
    --lengths 512,1Ki,2Ki --depths 6 --kinds single,multi --repeats 5
ulysft needle --config examples/facts.yaml model.name=runs/facts/best \
    --lengths 512,1Ki,2Ki --depths 6 --kinds single,multi --repeats 5

echo "== 7. Write a report"
ulysft report runs/facts --output runs/facts.html
