"""Sound changes to a program agree, faults depart, and the rest can't be compared."""

import shutil

import pytest

SOUND = [
    ("", "micro=4"),
    ("", "micro=2 order=backward padding=full"),
    ("", "order=evaluated wrap=nested"),
    ("", "wrap=compile"),
    ("", "precision=bf16"),
    ("", "precision=fp16"),
    ("", "optimizer=closure"),
    ("clip=0", "clip=0 precision=fp16 optimizer=fused"),
    ("optimizer=two", "optimizer=two micro=4"),
]
FAULTS = [
    ("clip=0", "clip=0 micro=4 fault=undivided", "step 1, first in the gradient", "4 times as"),
    ("", "micro=4 fault=early_clip", "step 1, first in the gradient", "before its last"),
    ("", "precision=fp16 fault=scaled_clip", "step 1, first in the gradient", ""),
    ("", "precision=bf16 fault=no_zero_grad", "step 2, first in the gradient", "no zero_grad"),
    ("", "precision=bf16 micro=4 fault=scheduler", "step 1, first in the lr", "It is 0.001 in"),
    ("", "precision=bf16 fault=ascent", "step 1, first in the update", ""),
]


@pytest.mark.parametrize(("a", "b"), SOUND)
def test_a_sound_change_agrees(orthotrain, loop, a, b):
    status, said = orthotrain("compare", loop(a), loop(b))
    assert status == 0, said
    assert "They agree up to step 2" in said
    assert "Dropout, which is off" in said
    assert "Whether they saw the same samples" not in said


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize(("a", "b"), SOUND)
def test_it_agrees_at_other_seeds(orthotrain, loop, a, b, seed):
    status, said = orthotrain("compare", loop(f"{a} seed={seed}"), loop(f"{b} seed={seed}"))
    assert status == 0, said


@pytest.mark.parametrize(("a", "b", "where", "detail"), FAULTS)
def test_a_fault_departs(orthotrain, loop, a, b, where, detail):
    status, said = orthotrain("compare", loop(a), loop(b))
    assert status == 1, said
    assert f"They depart at {where} of tokens.weight." in said
    assert detail in said
    assert orthotrain("compare", loop(b), loop(a))[0] == 1


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_ranks_agree_with_one_process(orthotrain, loop, wrap):
    status, said = orthotrain("compare", loop(), loop(f"wrap={wrap} micro=2", ranks=2))
    assert status == 0, said
    assert "2 ranks" in said


@pytest.mark.parametrize("settings", ["wrap=ddp fault=no_sync", "wrap=none"])
def test_ranks_that_never_synchronise_depart_even_from_themselves(orthotrain, loop, settings):
    apart = loop(settings, ranks=2)
    for other in loop(), apart:
        status, said = orthotrain("compare", other, apart)
        assert (status, "they don't synchronise" in said) == (1, True), said


def test_ranks_that_start_apart_depart_unless_they_could_be_shards(orthotrain, loop):
    apart = loop("fault=own_seeds", ranks=2)
    assert orthotrain("compare", loop(), apart)[0] == 1
    status, said = orthotrain("compare", apart, apart)
    assert (status, "start from different weights" in said) == (2, True), said


@pytest.mark.parametrize("wrap", ["", "nested"])
def test_clipping_does_not_hide_a_loss_that_is_not_divided(orthotrain, loop, wrap):
    status, said = orthotrain("compare", loop(), loop(f"micro=4 fault=undivided wrap={wrap}"))
    assert (status, "norm of the gradients before clipping" in said) == (1, True), said


def test_other_samples_cannot_be_compared(orthotrain, loop):
    status, said = orthotrain("compare", loop(), loop("data=1"))
    assert (status, "other samples at step 1" in said) == (2, True), said


def test_other_starting_weights_need_like(orthotrain, loop):
    same_data = "seed=1 data=-10"
    status, said = orthotrain("compare", loop(), loop(same_data))
    assert (status, "other starting weights, first in tokens.weight" in said) == (2, True), said
    sharded = loop(f"{same_data} wrap=fsdp", "--like", loop(), ranks=2)
    assert orthotrain("compare", loop(), sharded)[0] == 0


def test_a_skipped_step_is_no_step_whether_or_not_the_optimizer_is_fused(orthotrain, loop):
    overflowing = f"precision=fp16 clip=0 scale={2**24}"
    plain, fused = loop(overflowing), loop(f"{overflowing} optimizer=fused")
    status, said = orthotrain("compare", loop("clip=0"), fused)
    assert (status, "skipped" in said, "init_scale=" in said) == (2, True, True), said
    status, said = orthotrain("compare", plain, fused)
    assert (status, "The steps that the GradScaler" in said) == (0, True), said


def test_one_step_says_that_it_cannot_see_a_missing_zero_grad(orthotrain, loop):
    status, said = orthotrain("compare", loop(), loop("fault=no_zero_grad", "--steps", "1"))
    assert (status, "gradients that aren't zeroed" in said) == (0, True), said


@pytest.mark.parametrize(
    "name", ["recording.json", "run/rank-0/index.json", "run/rank-0/tensors.bin"]
)
def test_a_damaged_recording_cannot_be_compared(orthotrain, loop, tmp_path, name):
    copy = shutil.copytree(loop(), tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:50])
    for folder in copy, tmp_path / "missing":
        status, said = orthotrain("compare", loop(), folder)
        assert (status, str(folder) in said) == (2, True), said
