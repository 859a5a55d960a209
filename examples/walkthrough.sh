#!/usr/bin/env bash
# Runs the whole walk-through: it makes data, tunes SmolLM2-135M with LoRA and then with DPO, and compares the answers.
# docs/getting-started/walkthrough.md explains each step. Run it from the folder that holds examples/:
#
#     bash examples/walkthrough.sh
#
# If it is interrupted, run it again. A training run then resumes from its last checkpoint.
set -euo pipefail

# `ulysft generate` never overwrites a file, so this removes the answers of an earlier attempt.
rm -f runs/answers/before.jsonl runs/answers/after-sft.jsonl runs/answers/after-dpo.jsonl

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
    echo "The plot needs matplotlib. Run 'pip install matplotlib', and then the last command of this script."
fi
