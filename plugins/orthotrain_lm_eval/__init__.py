"""Scores a model on the tasks of lm-evaluation-harness, for `orthotrain eval --tasks`."""

from typing import Any

import orthotrain


@orthotrain.hookimpl
def orthotrain_score_tasks(
    session: "orthotrain.BuiltModel",
    tokenizer: "orthotrain.Tokenizer",
    stop_ids: list[int],
    options: dict[str, Any],
) -> dict[str, dict[str, float]]:
    orthotrain.import_extra("lm_eval", "--tasks", "tasks")
    from orthotrain_lm_eval.harness import HarnessModel, score_tasks

    model = HarnessModel(session, tokenizer, stop_ids, options["batch_size"])
    return score_tasks(model, **{key: x for key, x in options.items() if key != "batch_size"})
