"""Gates every causal model type of the installed Transformers, and prints a Markdown table.

    python -m orthotrain_transformers.survey FOLDER [TYPE ...]

Each type's result is a file in FOLDER. A type that has one is not gated again unless it is named,
so the same command resumes. Each type runs in a fork, which saves the imports and contains a crash.
"""

import argparse
import dataclasses
import gc
import json
import multiprocessing
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

import orthotrain
from orthotrain_transformers import samples, subjects
from orthotrain_transformers.library import error_summary
from orthotrain_transformers.loading import class_name

COLUMNS: dict[str, dict[str, Any]] = {
    "sdpa": {"attention": "sdpa"},
    "checkpoint": {"checkpoint": "on"},
    "reentrant": {"checkpoint": "reentrant"},
    "cache": {"use_cache": True},
    "right": {"batching": "right_padded"},
    "left": {"batching": "left_padded"},
    "packed": {"batching": "packed"},
    "accumulation": {"accumulation": True},
    "bf16": {"autocast": "bf16"},
    "fp16": {"autocast": "fp16"},
}
CELLS = {"passed": "pass", "failed": "**FAIL**", "skipped": "refused"}
VERSIONS = f"Transformers {transformers.__version__}, torch {torch.__version__}"


def causal_types() -> list[str]:
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def is_decoder_only(model_type: str) -> bool:
    """False for an encoder that can be run as a decoder, and for half of an encoder-decoder."""
    if class_name(model_type, "masked"):
        return False
    kind = transformers.CONFIG_MAPPING[model_type]
    return not getattr(kind, "is_encoder_decoder", False)


def gate_type(model_type: str) -> dict[str, Any]:
    """A brief gate on two short samples. A long one would take a recurrent model minutes."""
    try:
        model = subjects.named(f"{model_type}:causal", seed=0).model
        batch = samples.random_batch(model, samples.LENGTHS[:2], seed=0)
        subject = subjects.adapted(orthotrain.Subject(model, batch))
        subject = dataclasses.replace(subject, more_batches={})
        reports = [orthotrain.gate_model(subject, level="brief", workers=0)]
    except orthotrain.UsageError as error:
        return {"not_built": " ".join(str(error).split())}
    cells = {
        column: {"status": result.status, "detail": result.detail}
        for column, settings in COLUMNS.items()
        for result in reports[0].results
        if result.check.settings == settings
    }
    # A brief gate may try this pair only beside checkpointing, which turns the cache off.
    if cells["packed"]["status"] == cells["cache"]["status"] == "passed":
        pair = COLUMNS["packed"] | COLUMNS["cache"]
        if pair not in reports[0].culprits:
            with suppress(orthotrain.UsageError):  # the model refuses the pair
                reports.append(orthotrain.gate_model(subject, only=pair, workers=0))
    return {
        "cells": cells,
        "culprits": [culprit for report in reports for culprit in report.culprits],
        "report": "\n\n".join(str(each) for report in reports for each in report.findings),
    }


def _save(path: Path, result: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(result | {"versions": VERSIONS}, indent=1), encoding="utf-8")
    partial.replace(path)


def _gate_and_save(model_type: str, path: Path) -> None:
    start = time.process_time()
    try:
        result = gate_type(model_type)
    except Exception as error:  # one type's surprise must not end the survey
        result = {"not_built": f"The gate raised {error_summary(error)}"}
    _save(path, result | {"cpu_seconds": round(time.process_time() - start, 1)})


def _in_a_fork(model_type: str, path: Path, timeout: float) -> None:
    path.unlink(missing_ok=True)
    fork = multiprocessing.get_context("fork").Process(
        target=_gate_and_save, args=(model_type, path)
    )
    fork.start()
    fork.join(timeout)
    why = f"took over {timeout:.0f} s" if fork.is_alive() else f"exited with {fork.exitcode}"
    fork.kill()
    fork.join()
    if not path.exists():
        _save(path, {"not_built": f"The gate {why}."})


def _load(path: Path) -> dict[str, Any] | None:
    """The saved result, unless there is none or it is of other versions."""
    result = json.loads(path.read_bytes()) if path.exists() else {}
    return result if result.get("versions") == VERSIONS else None


def table(results: dict[str, dict[str, Any]]) -> str:
    decoders = [name for name in results if is_decoder_only(name)]
    gated = {name: result for name, result in results.items() if "cells" in result}
    lines = [
        f"{VERSIONS}. Built and gated: {len(gated.keys() & decoders)} of {len(decoders)} "
        f"decoder-only types, and {len(gated)} of all {len(results)} causal types. A † marks a "
        "type that isn't decoder-only.",
        "",
        _row("Type", *COLUMNS, "Fail only together"),
        _row(*["---"] * (len(COLUMNS) + 2)),
    ]
    labels = {name: f"`{name}`" + " †" * (name not in decoders) for name in results}
    for name, result in gated.items():
        cells = [CELLS[result["cells"][column]["status"]] for column in COLUMNS]
        together = [_together(culprit) for culprit in result["culprits"] if len(culprit) > 1]
        lines.append(_row(labels[name], *cells, "; ".join(together)))
    lines += ["", _row("Not built", "Why"), _row("---", "---")]
    for name in (name for name in results if name not in gated):
        why = results[name]["not_built"].replace("`", "'").replace("|", "\\|")
        lines.append(_row(labels[name], f"`{why}`"))
    return "\n".join(lines)


def _together(culprit: dict[str, Any]) -> str:
    return " + ".join(column for column, one in COLUMNS.items() if one.items() <= culprit.items())


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for each type's result")
    parser.add_argument("types", nargs="*", help="gate only these, even if they have a result")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one type")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.types) - set(causal_types()):
        parser.error(f"Transformers has no causal model of the type {', '.join(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    paths = {name: arguments.folder / f"{name}.json" for name in arguments.types or causal_types()}
    waiting = [name for name, path in paths.items() if arguments.types or not _load(path)]
    waiting.sort(key=lambda name: not is_decoder_only(name))

    if waiting:
        torch.set_num_threads(1)  # a pool of threads doesn't survive a fork
        # Trigger these lazy imports once here, so that the forks don't each repeat them.
        _ = transformers.Trainer, transformers.LlamaModel, orthotrain.gate_model
        gc.freeze()
    for number, name in enumerate(waiting, 1):
        print(f"{number} of {len(waiting)}: {name}", file=sys.stderr, flush=True)
        _in_a_fork(name, paths[name], arguments.timeout)
    if waiting:
        gc.unfreeze()
    print(table({name: _load(path) or {} for name, path in paths.items()}))


if __name__ == "__main__":
    main()
