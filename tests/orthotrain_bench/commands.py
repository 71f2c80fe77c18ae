import json
from pathlib import Path

from orthotrain.cli import main


def bench(*overrides, device="cpu"):
    main(["bench", "bench.seconds=0", f"trainer.device={device}", "hydra.run.dir=out", *overrides])
    return written()


def written():
    return json.loads(Path("out/bench.json").read_text())


def by_name(record):
    return {row["name"]: row for row in record["results"]}
