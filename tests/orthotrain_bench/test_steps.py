import re
from pathlib import Path

import pytest
import torch

import orthotrain
from tests.docs.test_run_pages import blocks
from tests.huggingface.commands import SMALL
from tests.orthotrain_bench.commands import bench, by_name

STEP = "bench.suite=step", *SMALL

# A peer that writes down what it is asked to do, and misbehaves as its name says.
NOTING = """
import os
from pathlib import Path
from orthotrain_bench import TimedStep

class Noting(TimedStep):
    def __init__(self, name):
        self.name = name

    def build(self, plan):
        self.plan, self.model = plan, torch.nn.Linear(2, 2)
        if self.name == "dies":
            os._exit(3)
        if self.name == "raises":
            raise KeyError("tile")
        if self.name == "huge":
            torch.empty(1 << 60, dtype=torch.uint8)
        if self.name == "crowded" and not Path("tried").exists():
            Path("tried").touch()
            raise MemoryError

    def take(self, step):
        largest = int(self.plan.batch(step).tokens.max())
        with open("notes", "a") as file:
            print(self.name, step, os.getpid(), os.getenv("TRITON_CACHE_DIR"), largest, file=file)
        return torch.tensor(torch.nan if self.name == "diverges" else 0.0)

@hookimpl
def orthotrain_step_peers():
    return {x: Noting(x) for x in ("a", "b", "dies", "raises", "huge", "crowded", "diverges")}
"""


def test_a_step_is_timed_beside_llama(site):
    graphs, ours, llama = bench(*STEP, "bench.peers=[llama,llama-graphs]")["results"]
    assert (graphs["status"], graphs["note"]) == ("skipped", "it needs a GPU")
    assert ours["ops"]["attention"] == "native"
    for row in ours, llama:
        assert row["tokens_per_second"] == pytest.approx(12 * 16 / row["step_ms"] * 1000)
        assert 0 < row["activation_bytes"] < row["peak_memory_bytes"]
        assert min(row["utilisation"], row["first_step_seconds"]) > 0


def test_scaling_keeps_the_tokens_and_recompute_shows_in_activations_alone(site):
    model = "model.width=32", "model.mlp_width=128", "model.dropout=0"
    rows = bench("bench.suite=scaling", *model, "bench.lengths=[64,1024]")["results"]
    shapes = [(row["batch_size"], row["sequence_length"]) for row in rows]
    assert shapes == [(12, 64)] * 3 + [(1, 1024)] * 3
    assert [row["ops"]["recompute"] for row in rows] == ["off", "on", "selective"] * 2
    assert rows[1]["activation_bytes"] < 0.6 * rows[0]["activation_bytes"]
    parameters = 4 * (32 * (4 * 32 + 3 * 128 + 2)) + 257 * 32
    resident = 12 * parameters + 4 * 26  # AdamW also counts the steps of each of the 26 tensors
    assert {row["peak_memory_bytes"] - row["activation_bytes"] for row in rows} == {resident}


def test_a_named_op_need_serve_only_the_shapes_that_are_timed_and_nothing_is_resumed(site):
    settings = "ops.attention=sdpa", "bench.dropouts=0", "resume=absent", "trainer.processes=2"
    (row,) = bench(*STEP, *settings, "model.dropout=0.1", "bench.peers=[]")["results"]
    assert (row["status"], row["ops"]["attention"]) == ("timed", "sdpa")


def test_a_step_that_is_foreseen_not_to_fit_is_skipped(site):
    (row,) = bench(*STEP, "model.vocab_size=2000000000", "bench.peers=[]")["results"]
    assert (row["status"], row["note"]) == ("skipped", "it doesn't fit in memory")


def test_all_get_ready_and_then_take_turns_in_their_own_processes(site):
    site.write("acme", NOTING)
    settings = "bench.parallel=3", "bench.cold=true", "bench.seconds=0.2", "model.vocab_size=5000"
    bench(*STEP, "bench.peers=[a,b]", *settings)
    notes = [line.split() for line in Path("notes").read_text().splitlines()]
    assert sorted(note[:2] for note in notes[:2]) == [["a", "1"], ["b", "1"]]
    turns = re.sub(r"(.)\1+", r"\1", "".join(note[0] for note in notes[2:]))
    assert re.fullmatch("(ab){2,9}a?", turns)
    first, second = {tuple(note[2:4]) for note in notes}
    assert not {*first} & {*second}
    assert max(int(note[4]) for note in notes) > 4900  # tokens come from the whole vocabulary


def test_a_failure_is_a_result_and_a_crowded_job_gets_another_try(site):
    site.write("acme", NOTING)
    rows = by_name(
        bench(*STEP, "bench.peers=[dies,raises,huge,crowded,diverges]", "bench.parallel=6")
    )
    assert {name: (row["status"], row["note"]) for name, row in rows.items()} == {
        "orthotrain": ("timed", ""),
        "dies": ("failed", "its process exited with 3"),
        "raises": ("failed", "KeyError: 'tile'"),
        "huge": ("skipped", "it doesn't fit in memory"),
        "crowded": ("timed", ""),
        "diverges": ("failed", "RunFailed: its loss is not finite"),
    }


def test_the_manuals_peers_are_timed(site):
    site.write("acme", *blocks("plugins", "python", "Benchmark peers"))
    assert by_name(bench(*STEP, "bench.peers=bigram"))["bigram"]["status"] == "timed"
    rows = by_name(bench("bench.ops=swiglu", "bench.workloads=768x*", "bench.peers=sigmoid"))
    assert (rows["sigmoid"]["status"], rows["sigmoid"]["peer"]) == ("timed", True)


def llama_and_plan(**model):
    config = orthotrain.Config(model=orthotrain.ModelConfig(**model))
    config.trainer.device = "cpu"
    plan = orthotrain.RunPlan(config)
    return plan.registry.gather("orthotrain_step_peers")["llama"], plan


@pytest.mark.parametrize("more", [{}, {"qk_norm": True, "head_dim": 16}])
def test_the_llama_has_our_shape_and_drops_out_its_branches(more):
    shape = {"layers": 1, "width": 32, "kv_heads": 2, "dropout": 0.5, "attention_dropout": 0}
    peer, plan = llama_and_plan(**shape, **more)
    peer.load(plan)
    peer.build(plan)
    llama, ours = peer.model, orthotrain.Decoder(plan.config.model, plan.ops)
    assert len({sum(p.numel() for p in model.parameters()) for model in (llama, ours)}) == 1
    tokens = torch.arange(8)[None]
    assert not torch.equal(llama(tokens).logits, llama(tokens).logits)
    assert torch.equal(llama.eval()(tokens).logits, llama(tokens).logits)


@pytest.mark.parametrize(
    ("model", "reason"),
    [({"z_loss": 1e-4}, "model.z_loss"), ({"block": "mine.Block"}, "model.block")],
)
def test_a_peer_that_would_do_other_work_is_skipped(model, reason):
    peer, plan = llama_and_plan(**model)
    with pytest.raises(orthotrain.Declined, match=reason):
        peer.check(plan)


@pytest.mark.gpu
def test_a_step_is_replayed_as_a_graph_on_a_gpu(site):
    (row,) = bench("bench.suite=step", "bench.peers=[]", device="cuda")["results"]
    assert (row["status"], row["cuda_graphs"]) == ("timed", True)
    assert 0 < row["activation_bytes"] < row["peak_memory_bytes"]
