"""A way to see each of PyTorch's ops that is quick to start."""

from typing import Any

from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """PyTorch's own hides its handler from Dynamo by importing that, which takes seconds.

    This one hides it by marking its code.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)  # type: ignore[no-untyped-call]
        skip = eval_frame._FrameAction.SKIP
        with_its_callees = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(cls.__torch_dispatch__.__code__, with_its_callees)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
