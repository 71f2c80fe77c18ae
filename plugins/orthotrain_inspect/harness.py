"""A session's model as the harness wants one. It reads text as the harness's `hf` model does."""

import difflib
import math
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from orthotrain import BuiltModel, RunFailed, Tokenizer, UsageError, generate_batch
from orthotrain_inspect.eval import TOKENS_IN_A_BATCH

TEXTS_IN_A_BATCH = 32  # that are generated side by side

Pair = tuple[list[int], list[int]]  # a context, and the continuation to score


def score_tasks(
    model: "HarnessModel",
    tasks: list[str],
    include_path: str | None,
    limit: int | None,
    num_fewshot: int | None,
) -> dict[str, dict[str, float]]:
    """Each task's figures, under the harness's own names, such as `acc,none`."""
    if include_path and not Path(include_path).is_dir():
        raise UsageError(f"--include-path {include_path} is not a folder of tasks.")
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(tasks) <= set(manager.all_tasks):  # listing the harness's own takes seconds
        manager = TaskManager(include_path=include_path)
    for task in (task for task in tasks if task not in manager.all_tasks):
        closest = difflib.get_close_matches(task, manager.all_tasks, n=1)
        advice = f"Did you mean {closest[0]}?" if closest else "`lm-eval ls tasks` lists them."
        raise UsageError(
            f"The harness has no task {task}. {advice}\nFor your own, add --include-path FOLDER."
        )
    try:
        found = simple_evaluate(
            model,
            tasks=tasks,
            task_manager=manager,
            limit=limit,
            num_fewshot=num_fewshot,
            log_samples=False,
        )
    except OSError as error:  # as for a data set that can't be fetched
        raise UsageError(f"The data of {', '.join(tasks)} can't be read: {error}") from error
    return {
        task: {name: float(x) for name, x in row.items() if "," in name and isinstance(x, Real)}
        for task, row in found["results"].items()
    }


class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(
        self, session: BuiltModel, tokenizer: Tokenizer, stop_ids: list[int], batch_size: int | None
    ) -> None:
        super().__init__()
        self.session, self.codec, self.rows = session, tokenizer, batch_size
        self.stop_ids = [*stop_ids, *([] if tokenizer.end is None else [tokenizer.end])]
        self.length = session.config.model.sequence_length
        added = tokenizer.added_tokens()
        self._special = {added[token] for token in tokenizer.special_tokens()}
        # Text with no context follows the token that is named as the start, or else the end.
        start = tokenizer.settings().get("bos_token")
        start = start.get("content") if isinstance(start, dict) else start
        prefix = added.get(str(start), tokenizer.end)
        self._prefix = tokenizer.encode_prompt()[0] if prefix is None else prefix

    @property
    def eot_token_id(self) -> int:
        return self._prefix if self.codec.end is None else self.codec.end

    @property
    def prefix_token_id(self) -> int:
        return self._prefix

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        is_plain = add_special_tokens is False or string.startswith(
            self.codec.decode([self._prefix])
        )
        ids = [*(() if is_plain else self.codec.start), *self.codec.encode(string)]
        if max(ids, default=0) >= (self.session.config.model.vocab_size or math.inf):
            raise UsageError(
                f"The tokenizer gives the id {max(ids)}, which the model doesn't have.\n"
                "Use the tokenizer that it was trained with."
            )
        return ids

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._scores([(context or [self._prefix], rest) for _, context, rest in requests])

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        totals = []
        for (text,) in (request.args for request in requests):
            windows = get_rolling_token_windows(self.tok_encode(text), self._prefix, self.length, 1)
            scores = self._scores([make_disjoint_window(window) for window in windows])
            totals.append(sum(score for score, _ in scores))
        return totals

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        texts: list[str] = []
        for settings, alike in groupby(requests, lambda request: request.args[1]):
            texts += self._generated([one.args[0] for one in alike], settings, seed=len(texts))
        return texts

    @torch.no_grad()
    def _scores(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        if (longest := max((len(rest) for _, rest in pairs), default=0)) > self.length:
            raise UsageError(
                f"A task has an answer of {longest} tokens, and the model's window has "
                f"{self.length}.\nSet --sequence-length {longest} or more."
            )
        inputs = [(context + rest)[-self.length - 1 : -1] for context, rest in pairs]
        # An empty continuation is certain. The longest go first, so that a batch pads little.
        order = sorted((n for n, x in enumerate(pairs) if x[1]), key=lambda n: -len(inputs[n]))
        scores, done = [(0.0, True)] * len(pairs), 0
        while done < len(order):
            width = len(inputs[order[done]])
            batch = order[done : done + (self.rows or max(1, TOKENS_IN_A_BATCH // width))]
            done += len(batch)
            rows = [inputs[n] + [0] * (width - len(inputs[n])) for n in batch]
            output = self.session.model(torch.tensor(rows, device=self.session.device))
            every = output if isinstance(output, torch.Tensor) else output[0]
            for n, logits in zip(batch, every, strict=True):
                targets = torch.tensor(pairs[n][1], device=logits.device)
                logits = logits[len(inputs[n]) - len(targets) : len(inputs[n])].float()
                score = float(logits.log_softmax(-1).gather(1, targets[:, None]).sum())
                if math.isnan(score):
                    raise RunFailed("The model's logits are not finite. Try --precision fp32.")
                scores[n] = score, bool((logits.argmax(-1) == targets).all())
        return scores

    def _generated(self, contexts: list[str], settings: dict[str, Any], *, seed: int) -> list[str]:
        settings = dict(normalize_gen_kwargs(settings))
        stops, most = [x for x in settings.pop("until") if x], settings.pop("max_gen_toks")
        temperature, top_k = settings.pop("temperature", 1.0), settings.pop("top_k", None)
        if not settings.pop("do_sample"):
            temperature = 0.0
            settings.pop("top_p", None)
        if unknown := [f"{key}={x}" for key, x in settings.items() if x not in (None, 1)]:
            raise UsageError(
                f"A task generates with {', '.join(unknown)}, and only temperature and top_k are "
                "supported.\nRun the harness itself on the model's export."
            )
        if most >= self.length:
            raise UsageError(
                f"A task generates up to {most} tokens, and the model's window has {self.length}."
                f"\nSet --sequence-length above {most}."
            )

        def text_of(ids: list[int]) -> str:
            return self.codec.decode([token for token in ids if token not in self._special])

        def has_stop(ids: list[int]) -> bool:
            return any(map(text_of(ids).__contains__, stops))

        answers = generate_batch(
            self.session.model,
            [(self.tok_encode(one) or [self._prefix])[most - self.length :] for one in contexts],
            max_tokens=most,
            sequence_length=self.length,
            end=self.stop_ids,
            temperature=temperature,
            top_k=top_k or None,
            seed=seed,
            batch_size=self.rows or TEXTS_IN_A_BATCH,
            until=has_stop,
        )
        texts = [text_of(ids) for ids in answers]
        for stop in stops:
            texts = [text.partition(stop)[0] for text in texts]
        return texts
