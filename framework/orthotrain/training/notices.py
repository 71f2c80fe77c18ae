"""What a run tells its user before it starts, because it would otherwise come as a surprise."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from orthotrain.config import Config, TrainerConfig
from orthotrain.data import Corpus
from orthotrain.distributed.world import World, launched_rank
from orthotrain.optim import idle_update_ops
from orthotrain.registry import Ops, Registry, model_request, named_choices


def slower_choices(config: Config, ops: Ops, registry: Registry) -> Iterator[str]:
    """A sentence for each reason why `auto` passed over a faster built-in implementation."""
    named, cases = named_choices(config.ops, registry), defaultdict(list)
    idle = idle_update_ops(config.optimizer, registry)
    for op, chosen in ops.implementations.items():
        offered = [x for x in registry.implementations if x.op == op and x.built_in]
        usable = [x for x in offered if x.runs_on(ops.device)]
        fastest = max(usable, key=lambda one: one.priority, default=chosen)
        if op in named or op in idle or fastest.priority <= chosen.priority:
            continue
        request = model_request(op, config.model, ops.device, ops.dtype, documents=ops.documents)
        parts = [x for x in registry.op(op).parts_in_use(request.arguments) if x in named]
        reasons = fastest.reasons(request) or [f"it would bypass ops.{x}={named[x]}" for x in parts]
        # Two plugins may offer one name, as PyTorch's and Triton's do with `flash`.
        other = f"{fastest.plugin}'s" if fastest.name == chosen.name else fastest.name
        cases["; ".join(reasons)].append(f"ops.{op}={chosen.name} (not {other})")
    for reason, settings in cases.items():
        yield f"auto passes over a faster implementation, since {reason}: {', '.join(settings)}."


def unused_settings(
    config: Config, corpus: Corpus, ops: Ops, world: World, registry: Registry
) -> Iterator[str]:
    """A sentence for each setting that was made, and that has no effect on this run."""
    data, trainer = config.data, config.trainer
    is_text = [part.is_text for part in corpus.parts]
    model = config.model
    rules = [
        (
            # A window that came with the weights in `init_from` isn't the user's setting.
            any(model.windows)
            and not any(map(model.window_of, range(model.layers)))
            and not (config.init_from or model.own_classes),
            f"model.window={model.window} has no effect, since it is no shorter than "
            f"model.sequence_length={model.sequence_length}.",
        ),
        (
            trainer.strategy != "ddp" and not world.joined,
            f"trainer.strategy={trainer.strategy} has no effect on one process. "
            "Set trainer.processes too.",
        ),
        (
            launched_rank() is not None and trainer.processes not in (1, world.size),
            f"trainer.processes={trainer.processes} has no effect under torchrun, which has "
            f"started {world.size}.",
        ),
        (
            trainer.peer_timeout != TrainerConfig.peer_timeout and launched_rank() is None,
            f"trainer.peer_timeout={trainer.peer_timeout:g} has no effect on one machine.",
        ),
        (
            trainer.own_masks and not draws_own_masks(config, ops),
            "trainer.own_masks=true has no effect, since no implementation that is named under ops "
            "draws masks of its own in this run.",
        ),
        (
            data.encoding != "utf-8" and not (any(is_text) and (data.path or data.val_path)),
            f"data.encoding={data.encoding} has no effect, since no text file is read.",
        ),
        (
            data.bin_dtype is not None and all(is_text),
            f"data.bin_dtype={data.bin_dtype} has no effect, since no .bin file is read.",
        ),
        (
            data.field not in (None, "text") and not (data.path or data.val_path),
            f"data.field={data.field} has no effect, since data.path is unset.",
        ),
    ]
    yield from (sentence for applies, sentence in rules if applies)
    idle = idle_update_ops(config.optimizer, registry)
    for op, name in named_choices(config.ops, registry).items():
        if op in idle and name == registry.op(op).baseline:  # any other is refused
            yield f"ops.{op}={name} has no effect with optimizer.name={config.optimizer.name}."

    # A script can assign to any attribute of a dataclass, a mistyped one too.
    sections = {f"{name}.": x for name, x in vars(config).items() if is_dataclass(x)}
    for prefix, section in {"": config, **sections}.items():
        for name in sorted(vars(section).keys() - {one.name for one in fields(section)}):
            yield f"{prefix}{name} is not a setting, so it has no effect."


def draws_own_masks(config: Config, ops: Ops) -> bool:
    """Whether an implementation draws dropout masks of its own, which gives up exact resume."""
    return config.trainer.own_masks and any(
        one.own_masks and model_request(op, config.model, ops.device, ops.dtype).p > 0
        for op, one in ops.implementations.items()
    )
