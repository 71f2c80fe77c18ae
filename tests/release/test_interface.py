"""A program or a command line that was written against the release still works."""

import itertools

import pytest

import orthotrain
from tests.release import observing
from tests.release.observing import recorded


def breaks(released, current):
    """The names whose description has changed in a way that a caller could notice."""
    found = {}
    for name, before in released.items():
        now = current.get(name)
        if now is None or not all(_keeps(key, before[key], now.get(key)) for key in before):
            found[name] = f"was {before}, is {now}"
    return found


def _keeps(aspect, before, now):
    if aspect == "bases":
        return set(before) <= set(now or ())
    if aspect == "parameters":
        return now is not None and _takes_every_call(before, now)
    return before == now


def _takes_every_call(before, now):
    old, new = (dict(text.partition("=")[::2] for text in one) for one in (before, now))
    old_order, new_order = _positional(old), _positional(new)
    return (
        new_order[: len(old_order)] == old_order
        and ("*args" not in old or new_order == old_order)
        and all(name in new and old[name] in ("", new[name]) for name in old.keys() - {"*"})
        and all(new[name] or name.startswith("*") for name in new.keys() - old.keys())
    )


def _positional(parameters):
    return list(itertools.takewhile(lambda name: not name.startswith("*"), parameters))


def test_every_public_name_keeps_its_signature():
    assert breaks(recorded("interface"), observing.interface()) == {}


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, new=0, *, newer=0, c=2, **more: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, new: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (lambda renamed, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (None, True),
    ],
)
def test_additions_are_told_from_breaks(changed, is_break):
    released = observing.describe("f", lambda a, b=1, *, c=2: 0)
    assert bool(breaks(released, observing.describe("f", changed))) == is_break


@pytest.mark.parametrize("name", ["UsageError", "Declined", "RunFailed"])
def test_an_error_is_still_made_from_a_message(name):
    assert str(getattr(orthotrain, name)("Why.")) == "Why."


def test_every_implementation_keeps_its_name():
    registry = orthotrain.Registry()
    for op, names in recorded("implementations").items():
        assert set(names) <= set(registry.names(op)), op
        assert registry.op(op).baseline == names[0]


@pytest.mark.parametrize(("name", "flags"), recorded("flags").items(), ids=recorded("flags"))
def test_every_command_keeps_its_flags(name, flags):
    assert set(flags) <= set(observing.flags(name))


@pytest.mark.parametrize("line", recorded("settings"))
def test_every_config_key_keeps_its_default(line):
    released, current = recorded("settings")[line], observing.settings(line)
    assert {key: current.get(key, "is gone") for key in released} == released
