#!/usr/bin/env bash
# Draws the README's pictures again. It needs orthotrain with the extras `sweeps` and `transformers`.
set -euo pipefail
pictures=$(realpath "$(dirname "$0")/../docs/pictures")
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT

orthotrain train sweep=modern trainer.eval_every=30 hydra.sweep.dir=sweep
orthotrain report sweep --compare --plot "$pictures/sweep.png"

# This gate finds faults, and so exits with 1.
orthotrain gate subject=transformers:bert:classifier hydra.run.dir=gate || [ $? = 1 ]
# The lower half of its card is empty.
python -c 'import sys, PIL.Image as i; i.open(sys.argv[1]).crop((0, 0, 400, 150)).save(sys.argv[2])' \
    gate/verdict.png "$pictures/verdict.png"
