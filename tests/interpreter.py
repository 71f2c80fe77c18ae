"""Importing this makes Triton use its interpreter, unless there is a GPU."""

import importlib
import os
from unittest import mock

import torch

# Triton chooses when it is first imported, which torch.compile might do first. Counting the GPUs,
# unlike asking whether one is available, leaves a process fit to fork.
if not torch.cuda.device_count():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        importlib.import_module("triton.language")
