"""`train` and `resume` as in runs.py, but through `Trainer`, for tests that aren't of the command.

Hydra would take longer than these runs do.
"""

import sys

from hydra.core.override_parser.overrides_parser import OverridesParser

from orthotrain import Interrupted, RunFailed, Trainer, UsageError
from tests.training.runs import small_config


def train(folder, *overrides, status=0):
    assert _status(lambda: Trainer(_changed(small_config(), overrides), folder)) == status
    return folder


def resume(folder, *overrides, status=0):
    assert _status(lambda: Trainer(_changed(Trainer.resuming(folder).config, overrides))) == status


def _changed(config, overrides):
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        owner, (*path, name) = config, override.key_or_group.split(".")
        for part in path:
            owner = owner.setdefault(part, {}) if isinstance(owner, dict) else getattr(owner, part)
        if isinstance(owner, dict):
            owner[name] = override.value()
        else:
            setattr(owner, name, override.value())
    return config


def _status(make_trainer):
    try:
        make_trainer().fit()
    except (UsageError, RunFailed, Interrupted) as error:
        print(error, file=sys.stderr)
        if isinstance(error, Interrupted):
            return 128 + error.signal
        return 2 if isinstance(error, UsageError) else 1
    return 0
