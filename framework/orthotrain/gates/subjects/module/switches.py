"""The built-in switches. Each is written the way that a plain training script would write it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from orthotrain.errors import Declined
from orthotrain.gates.subjects.module.batches import halves, sample_count
from orthotrain.gates.subjects.module.compiling import compiled_graphs
from orthotrain.gates.subjects.module.subject import Loss, Step, Switch

CHECKPOINT, AUTOCAST, SDPA = "checkpoint", "autocast", "sdpa"
MICRO_BATCHES, COMPILE, DDP = "micro_batches", "compile", "ddp"

_BACKENDS = {"math": SDPBackend.MATH, "flash": SDPBackend.FLASH_ATTENTION}
_GPU_BACKENDS = {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def built_in_switches(device: torch.device) -> list[Switch]:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    backends = _BACKENDS | (_GPU_BACKENDS if device.type == "cuda" else {})
    return [
        _Checkpoints(reentrant=False).switch("on"),
        _Checkpoints(reentrant=True).switch("reentrant"),
        *(
            Switch(AUTOCAST, name, context=partial(torch.autocast, device.type, dtype))
            for name, dtype in dtypes.items()
        ),
        *(Switch(SDPA, name, context=partial(sdpa_kernel, one)) for name, one in backends.items()),
        Switch(MICRO_BATCHES, step=in_micro_batches),
        Switch(COMPILE, model=torch.compile, context=_requiring_a_graph, slow=True),
        Switch(DDP, step=across_ranks, slow=True),
    ]


class _Checkpoints:
    """Checkpoints each repeated block, and declines if the loss reaches none of them."""

    def __init__(self, *, reentrant: bool) -> None:
        self.reentrant, self._reached = reentrant, False

    def switch(self, value: str) -> Switch:
        return Switch(CHECKPOINT, value, model=self._wrap, context=self._requiring_a_call)

    def _wrap(self, model: nn.Module) -> None:
        blocks = dict.fromkeys(_repeated_blocks(model))  # a shared block is wrapped only once
        if not blocks:
            raise Declined("the model has no repeated blocks to checkpoint")
        all_train = all(weight.requires_grad for weight in model.parameters())
        for block in blocks:
            block.forward = partial(self._call, block.forward, all_train)

    def _call(
        self, forward: Callable[..., Any], all_train: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._reached = True
        if self.reentrant:
            return _reentrant(forward, all_train, args, kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    @contextmanager
    def _requiring_a_call(self) -> Iterator[None]:
        self._reached = False
        yield
        if not self._reached:
            raise Declined("the loss never calls the model's repeated blocks")


def _repeated_blocks(parent: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules with weights that are in a list or have siblings of their class."""
    children = [x for x in parent.children() if next(x.parameters(), None) is not None]
    of_class = Counter(map(type, children))
    for child in children:
        repeats, is_leaf = of_class[type(child)] > 1, next(child.children(), None) is None
        if isinstance(parent, nn.ModuleList):
            is_block = True
        else:
            is_block = repeats and (isinstance(parent, nn.Sequential) or not is_leaf)
        if is_block and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
            yield child
        else:
            yield from _repeated_blocks(child)


def _reentrant(
    forward: Callable[..., Any], all_train: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `forward` in a reentrant checkpoint, which needs flat arguments and results."""
    inputs, input_tree = tree_flatten((args, kwargs))
    if all_train and not any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        # The block's input is the batch itself, so a script must set requires_grad on it, and so do
        # we. Behind frozen weights we don't, because scripts often forget it there and the gate
        # should catch that.
        if not any(map(_is_float, inputs)):
            return forward(*args, **kwargs)
        inputs = [x.detach().requires_grad_() if _is_float(x) else x for x in inputs]
    output_trees = []

    def flat_forward(*flat: Any) -> tuple[Any, ...]:
        args, kwargs = tree_unflatten(flat, input_tree)
        outputs, tree = tree_flatten(forward(*args, **kwargs))
        output_trees.append(tree)
        return tuple(outputs)

    outputs = checkpoint(flat_forward, *inputs, use_reentrant=True)
    return tree_unflatten(outputs, output_trees[0])


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def in_micro_batches(step: Step, model: nn.Module, batch: Any, loss: Loss) -> tuple[Tensor, float]:
    totals, counts = zip(*(step(model, part, loss) for part in halves(batch)), strict=True)
    return torch.stack(totals).sum(), sum(counts)


def across_ranks(
    step: Step, model: nn.Module, batch: Any, loss: Loss, *, find_unused: bool = True
) -> tuple[Tensor, float]:
    """The step of one of two DDP ranks. It returns their mean, as DDP does for the gradients."""
    if sample_count(batch) < 2:
        raise Declined("the batch has only one sample")
    # DDP prints a warning if it looks for unused weights and finds none, so give it one.
    spare = nn.Parameter(next(model.parameters()).new_zeros(1), requires_grad=find_unused)
    model.register_parameter("never_used", spare)
    replica = _Replica(model, find_unused_parameters=find_unused)
    calls = []
    replica.register_forward_pre_hook(lambda *_: calls.append(True))
    total, count = step(replica, halves(batch)[dist.get_rank()], loss)
    if not calls:
        raise Declined("the loss never calls the model itself, so DDP would take no part")
    sums = torch.tensor([float(total), count], dtype=torch.float64)
    dist.all_reduce(sums)
    return (sums[0] / 2).to(total), float(sums[1]) / 2


class _Replica(DistributedDataParallel):
    """Lets a loss read the model's attributes, as it does without DDP."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


@contextmanager
def _requiring_a_graph() -> Iterator[None]:
    yield
    if not compiled_graphs():
        raise Declined("torch.compile found nothing to compile in what the loss calls")
