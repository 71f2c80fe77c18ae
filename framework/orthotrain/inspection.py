"""For tools that look at a trained model, or at a run's data, and train nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from orthotrain.batch import Batch
from orthotrain.config import Config, DataConfig, TrainerConfig
from orthotrain.data import Batches, Corpus, load_corpus, load_held_out
from orthotrain.runs.checkpoints import Checkpoint
from orthotrain.runs.model_files import stop_ids
from orthotrain.runs.sources import config_of, context_of, length_for, open_source, refuse_text
from orthotrain.runs.start import choose_start
from orthotrain.system.caches import caching_in
from orthotrain.system.terminal import showing_progress
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer
from orthotrain.training.backprop import autocast
from orthotrain.training.build import BuiltModel, session_of
from orthotrain.training.dry_runs import leaving_no_trace, precompile
from orthotrain.training.evaluation import Score, score
from orthotrain.training.memory import explaining_out_of_memory

SECONDS_BETWEEN_LINES = 10
_SMALLER = "Use --precision bf16 or another --device, or for eval, a smaller --batch-size."


class TrainedModel:
    """A run, a checkpoint or a model in a plugin's format. Only `session` reads its weights."""

    def __init__(
        self, source: str | Path | Checkpoint, *, best: bool = False, trust_code: bool = False
    ) -> None:
        self._source = opened = (
            source
            if isinstance(source, Checkpoint)
            else open_source(source, best=best, trust_code=trust_code)
        )
        self.config, self.context = config_of(opened), context_of(opened)
        self.progress = opened.progress if isinstance(opened, Checkpoint) else None

    def tokenizer(self) -> Tokenizer | None:
        return self._source.tokenizer()

    def stop_ids(self) -> list[int]:
        return stop_ids(self._source.model_files())

    def held_out(self, data: DataConfig, tokenizer: Tokenizer | None) -> Corpus:
        """All of `data.path`, to score it on. With no tokenizer, that can only be ids."""
        corpus = load_held_out(data, tokenizer or ByteTokenizer())
        if tokenizer is None:
            refuse_text(corpus, "The model", "--tokenizer")
        remedy = "Use the tokenizer that it was trained with, and check --bin-dtype for a .bin."
        size = self.config.model.vocab_size or corpus.vocab_size
        corpus.check_vocabulary(size, "the model", remedy)
        return corpus if tokenizer else replace(corpus, tokenizer=IdTokenizer(size))

    def length_for(self, corpus: Corpus, length: int) -> int:
        """`length`, or as much more of the model's context as the conversations need."""
        return length_for(corpus, length, self.context)

    @contextmanager
    def session(
        self, trainer: TrainerConfig, data: DataConfig, length: int
    ) -> Iterator[BuiltModel]:
        """A session that only evaluates. Inside, even a plain module has `trainer.precision`."""
        model = replace(self.config.model, sequence_length=length)
        with explaining_out_of_memory(_SMALLER), caching_in(data.cache_dir):
            config = replace(self.config, model=model, data=data, trainer=trainer)
            session = session_of(self._source, config, frozen=True)
            with autocast(session.ops.device, session.ops.dtype):
                yield session

    def score(self, trainer: TrainerConfig, data: DataConfig, length: int, corpus: Corpus) -> Score:
        """The loss on all that `held_out` gave, in windows of `length`."""
        data, total = replace(data, document_masks=corpus.has_documents), len(corpus.val[0].tokens)
        model = replace(self.config.model, sequence_length=length)
        batches = Batches(corpus, model, trainer.batch_size, seed=0)

        def shown() -> Iterator[Batch]:
            for number, batch in enumerate(batches.validation(), start=1):
                yield batch.without_blanks()
                if (done := number * batch.tokens.numel()) < total:
                    show(f"{done:,} of {total:,} tokens", done, total)

        def rehearse() -> None:
            first = (batch.without_blanks() for batch in islice(batches.validation(), 1))
            with leaving_no_trace(session.model, session.device):
                score(session.backprop, first, session.device)

        progress = showing_progress(SECONDS_BETWEEN_LINES)
        with self.session(trainer, data, length) as session, progress as show:
            precompile(session.ops, rehearse)
            return score(session.backprop, shown(), session.device, corpus.tokenizer)


def load_batches(config: Config) -> Batches:
    """Those that a new run would train and validate on. No model is built."""
    start = choose_start(config)
    corpus = load_corpus(config.data, start.tokenizer)
    run = start.config_for(corpus)
    return Batches(corpus, run.model, run.trainer.batch_size, run.data_seed)
