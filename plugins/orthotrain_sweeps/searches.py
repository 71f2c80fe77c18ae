"""Lets an Optuna search resume.

With its seed, a sampler proposes the same trials again, and the finished ones answer at once.
"""

import random
from pathlib import Path

from omegaconf import DictConfig

from orthotrain import json_or_empty, write_json

SEARCH = "search.json"


def prepare_search(sweeper: DictConfig, folder: Path, *, resumes: bool) -> None:
    """Change the sweeper's settings, so that it goes on where the folder's search left off."""
    seed = sweeper.sampler.get("seed")
    if seed is None:
        seed = json_or_empty(folder / SEARCH).get("seed", random.SystemRandom().getrandbits(31))
        write_json(folder / SEARCH, {"seed": seed})
    if resumes and sweeper.storage and sweeper.study_name:
        seed += _continue_study(sweeper)  # or the sampler would begin with the same trials
    if "seed" in sweeper.sampler:
        sweeper.sampler.seed = seed
    else:
        random.seed(seed)  # the grid's sampler takes none, and draws from Python's generator


def _continue_study(sweeper: DictConfig) -> int:
    """A study that the user stores has its trials already. Returns how many."""
    import optuna

    try:
        study = optuna.load_study(study_name=sweeper.study_name, storage=sweeper.storage)
    except KeyError:
        return 0
    trials, states = study.trials, optuna.trial.TrialState
    done = [one.params for one in trials if one.state == states.COMPLETE]
    sweeper.n_trials = max(0, sweeper.n_trials - len(done))
    for trial in trials:
        if trial.params and trial.params not in done:
            study.enqueue_trial(trial.params)
            done.append(trial.params)
    return len(trials)
