"""`gate_step`, on a loop that stands for another library's trainer."""

import dataclasses
import itertools

import pytest
import torch
from torch import nn

import orthotrain


def step(model, batch, settings):
    parts, total = batch.chunk(settings.get("parts", 1)), 0
    for part in parts:
        with torch.autocast("cpu", enabled="bf16" in settings):
            loss = model(part).float().square().mean()
        if "undivided" not in settings:
            loss = loss / len(parts)
        if {"slightly", "off"} <= settings.keys():
            loss = loss * 1.001
        loss.backward()
        total += loss.detach()
    return total


def subject(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
    return orthotrain.StepSubject(model, torch.randn(8, 16), step, settings, name="Loop")


def test_a_sound_step_passes_and_its_model_is_untouched():
    sound = subject(bf16=True, parts=4)
    report = orthotrain.gate_step(sound)
    assert (report.passed, report.failed, report.subject) == (3, 0, "Loop")
    assert all(weight.grad is None for weight in sound.model.parameters())


def test_the_culprit_is_the_fewest_settings_that_fail():
    broken = subject(bf16=True, parts=4, undivided=True)
    report = orthotrain.gate_step(broken)
    assert report.culprits == [{"parts": 4, "undivided": True}]
    assert "off by 300%" in report.explain()
    assert "switches=['parts', 'undivided']" in report.findings[0].command


def test_16_bits_hide_no_small_fault():
    report = orthotrain.gate_step(subject(slightly=True, off=True, bf16=True))
    assert report.culprits == [{"slightly": True, "off": True}]


def test_a_step_that_gives_other_gradients_each_time_is_refused():
    calls = itertools.count(1)
    drifting = dataclasses.replace(
        subject(parts=4), step=lambda m, x, s: step(m, x * next(calls), s)
    )
    with pytest.raises(orthotrain.UsageError, match="different gradients each time"):
        orthotrain.gate_step(drifting)


def test_settings_that_are_left_out_are_listed_and_unknown_ones_refused():
    report = orthotrain.gate_step(subject(parts=4, undivided=True), switches=["parts"])
    assert (report.failed, list(report.not_checked)) == (0, ["undivided"])
    with pytest.raises(orthotrain.UsageError, match="fp8 is not among"):
        orthotrain.gate_step(subject(parts=4), switches=["fp8"])
