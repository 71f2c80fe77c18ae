"""Each name that the manual of release 0.2.0 showed is still there."""

import dataclasses
import importlib.util
import inspect
import re
import runpy

import pytest
import torch

import orthotrain
from tests.release import observing
from tests.release.observing import recorded

NAMES = recorded("0.2.0/names")
INSTANCES = {  # these have members that their classes don't show
    "Call": lambda: orthotrain.Call(),
    "Inputs": lambda: orthotrain.Inputs(torch.device("cpu"), torch.float32),
    "Ops": lambda: orthotrain.bind(model=orthotrain.ModelConfig(vocab_size=256)),
}


def find(path):
    owner, _, name = path.rpartition(".")
    if path == "load_tokenizer()":
        return orthotrain.load_tokenizer("bytes")
    if owner == "ops":
        return orthotrain.BUILT_IN_OPS[name].reference
    if owner:
        # Not imported: that would settle, for later tests, whether Triton's interpreter is used.
        value = runpy.run_path(importlib.util.find_spec(f"orthotrain.{owner}").origin)[name]
        return getattr(value, "fn", value)  # the function under `triton.jit`
    return getattr(orthotrain, name)


@pytest.mark.parametrize(("path", "shown"), NAMES["python"].items(), ids=NAMES["python"])
def test_a_public_name_keeps_its_parameters_and_members(path, shown):
    value = find(path)
    if parameters := shown.get("parameters"):
        now = inspect.signature(value).parameters
        assert set(parameters) <= now.keys()
    value = INSTANCES[path]() if path in INSTANCES else value
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    assert set(shown.get("members", ())) <= {*dir(value), *(field.name for field in fields)}


@pytest.mark.parametrize("name", ["UsageError", "Declined", "RunFailed"])
def test_an_error_is_still_made_from_a_message(name):
    assert str(getattr(orthotrain, name)("Why.")) == "Why."


def test_every_implementation_keeps_its_name():
    registry = orthotrain.Registry()
    for op, names in NAMES["implementations"].items():
        assert set(names) <= set(registry.names(op)), op


@pytest.mark.parametrize(("name", "flags"), NAMES["flags"].items(), ids=NAMES["flags"])
def test_every_command_keeps_its_flags(name, flags):
    assert set(flags) <= set(observing.flags(name))


@pytest.mark.parametrize(("name", "keys"), NAMES["settings"].items(), ids=NAMES["settings"])
def test_every_setting_keeps_its_key(name, keys):
    assert set(keys) <= observing.settings(name).keys()


def test_every_size_recipe_and_sweep_keeps_its_name():
    listed = dict(re.findall(r"(?m)^(\w+): (.+)$", observing.command("train", "--help")))
    for group, names in NAMES["groups"].items():
        assert set(names) <= set(listed[group].split(", "))
