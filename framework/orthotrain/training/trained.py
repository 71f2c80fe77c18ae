"""A trained model, read back from a run, a checkpoint or another library's files."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from orthotrain.config import Config, ObjectiveConfig, TrainerConfig
from orthotrain.runs.sources import Source, config_of, open_source
from orthotrain.runs.start import start_from
from orthotrain.system.devices import choose_device
from orthotrain.system.world import World
from orthotrain.training.session import Session


def load_model(
    folder: str | Path,
    *,
    best: bool = False,
    device: str = "cpu",
    precision: str = "auto",
    trust_code: bool = False,
) -> nn.Module:
    """The model of a run, a checkpoint or a Hugging Face source, with its weights, in eval mode.

    A run gives its newest checkpoint, or its `best`. The ops are chosen for `device`, so name the
    device here rather than moving the model afterwards. `trust_code` imports the classes that
    the run names, even if they may have come with it.
    """
    source = open_source(folder, best=best, trust_code=trust_code)
    where = TrainerConfig(device=str(device), precision=precision)
    return session_of(source, replace(config_of(source), trainer=where)).model


def session_of(source: Source, config: Config) -> Session:
    """A session that only evaluates, where and in the precision that `config.trainer` says.

    Its objective is the next token, and every op is left at auto. What the run named may not be
    installed here, and no implementation changes the maths.
    """
    config = replace(config, ops={}, objective=ObjectiveConfig(), resume=None, init_from=None)
    place = choose_device(config.trainer.device), World()
    return Session(config, trains=False, start=start_from(source, config), place=place)
