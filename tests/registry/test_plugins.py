"""A broken plugin is listed with its error, and everything else keeps working."""

import importlib

import pytest
import torch

import orthotrain
from orthotrain.cli import main
from orthotrain.registry import default_registry
from tests.registry.installing import offering

MINE = 'Implementation("rmsnorm", "mine", rmsnorm)'
GOOD = offering('Implementation("rmsnorm", "good", rmsnorm)')


def hook(name, value, parameters=""):
    return f"@hookimpl\ndef orthotrain_{name}({parameters}): return {value}\n"


def options(field):
    declaration = f"import dataclasses, typing\n@dataclasses.dataclass\nclass Options: {field}\n"
    return declaration + hook("options", "Options")


def new_op(extra="", name="twice"):
    return hook("ops", f"[Op(name={name!r}, reference=lambda x: 2 * x, cases=list, {extra})]")


BROKEN = {
    "import": ("import no_such_module", "ModuleNotFoundError"),
    "syntax": ("def (:", "SyntaxError"),
    "exit": ("raise SystemExit('no GPU')", "no GPU"),
    "raises": (hook("implementations", "1 / 0"), "ZeroDivisionError"),
    "misspelled": (hook("implementation", "[]"), "did you mean orthotrain_implementations"),
    "misspelled-unmarked": (offering(MINE) + "def orthotrain_gate(): ...", "orthotrain_gates?"),
    "unmarked": ("def orthotrain_ops(): return []", "lacks the decorator"),
    "no-hook": ("", "implements no hook"),
    "unknown-argument": (hook("listeners", "[]", "trainer"), "trainer"),
    "defaulted-argument": (hook("listeners", "[]", "run=None"), "would never be passed"),
    "not-a-list": (hook("implementations", MINE), "must return a list"),
    "none": (hook("implementations", "None"), "must return a list"),
    "wrong-items": (offering("rmsnorm"), "list of orthotrain.Implementation"),
    "version": (hook("api_version", "2") + hook("ops", "[]", "new"), "targets API version 2"),
    "reserved": (offering('Implementation("rmsnorm", "auto", rmsnorm)'), "another name"),
    "odd-name": (offering('Implementation("rmsnorm", "a,b", rmsnorm)'), "identifiers"),
    "no-function": (offering('Implementation("rmsnorm", "mine", 3)'), "function of"),
    "device-objects": (offering(MINE[:-1] + ", devices=[torch.device('cpu')])"), "('cuda',)"),
    "dtype-names": (offering(MINE[:-1] + ", dtypes=['fp32'])"), "(torch.float32,)"),
    "description": (offering(MINE[:-1] + ", description=None)"), "must be a str"),
    "devices": (offering(MINE[:-1] + ", devices='cuda')"), "must be a tuple"),
    "unknown-op": (offering('Implementation("layernorm", "mine", rmsnorm)'), "doesn't exist"),
    "op-name": (new_op(name="device"), "can't name an op"),
    "op-part": (new_op("parts=('nothing',)"), "its part nothing"),
    "op-argument": (new_op("later_arguments=('window',)"), "later argument window"),
    "op-baseline": (
        new_op() + offering('Implementation("twice", "composed", "absent:twice")'),
        "No module named 'absent'",
    ),
    "built-in-op": (new_op(name="rmsnorm"), "both define the op rmsnorm"),
    "options-kind": (hook("options", "{}"), "must return a dataclass"),
    "options-default": (options("tile: int"), "tile"),
    "options-type": (options("mode: typing.Literal['a'] = 'a'"), "its option mode"),
    "options-frozen": (
        options("tile: int = 1").replace("s.dataclass", "s.dataclass(frozen=True)"),
        "frozen",
    ),
    "config-path": (hook("config_path", "'s3://configs'"), "doesn't exist"),
    "gates": (hook("gates", "[print]"), "list of orthotrain.Gate"),
}


@pytest.mark.parametrize(("source", "error"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_listed_and_harms_no_other(site, capsys, source, error):
    site.write("bad", source)
    site.write("good", GOOD)
    main(["ops", "--device=cpu"])
    table, _, problems = capsys.readouterr().out.partition("\n\n")[2].partition("\n\n")
    assert error in problems
    assert "bad" in problems
    assert ["rmsnorm", "good", "good", "yes"] in [line.split() for line in table.splitlines()]
    assert orthotrain.bind({"rmsnorm": "good"}).names["rmsnorm"] == "good"


def test_naming_what_a_broken_plugin_would_offer_gives_its_error(site):
    site.write("bad", "import no_such_module\n" + offering(MINE))
    with pytest.raises(orthotrain.UsageError, match=r"(?s)not installed.*no_such_module"):
        orthotrain.bind({"rmsnorm": "mine"})


def test_two_packages_that_claim_a_name_are_both_reported(site, capsys):
    site.write("first", offering(MINE))
    site.write("second", offering(MINE))
    main(["ops"])
    clash = "first and second both claim ops.rmsnorm=mine"
    assert clash in capsys.readouterr().out
    with pytest.raises(orthotrain.UsageError, match=clash):
        orthotrain.bind({"rmsnorm": "mine"})


def test_two_entry_points_of_one_name_both_load(site):
    site.write("first", offering(MINE), name="same")
    site.write("second", GOOD, name="same")
    assert default_registry().problems == ["first and second both call their plugin same."]
    assert {"mine", "good"} < set(default_registry().names("rmsnorm"))


def test_what_every_run_needs_cannot_be_taken_over(site):
    claims = (
        'Implementation("rmsnorm", "composed", abs)',
        'Implementation("twice", "composed", abs)',
    )
    site.write("a_claimant", offering(*claims))
    site.write("b_owner", new_op())
    site.write("c_rival", new_op())
    assert len(default_registry().problems) == 3
    ops = orthotrain.bind()
    assert ops.implementations["rmsnorm"].built_in
    assert ops.twice(torch.tensor(-1.0)) == -2


WRAPPER = 'inner = orthotrain.implementation("rmsnorm", "composed")\n'
OFFER = 'Implementation("rmsnorm", "mine", inner)'


@pytest.mark.parametrize(
    "source",
    [
        WRAPPER + offering(OFFER),
        f"@hookimpl\ndef orthotrain_implementations():\n {WRAPPER} return [{OFFER}]",
    ],
    ids=["at-import", "in-a-hook"],
)
@pytest.mark.parametrize("imported_first", [False, True])
def test_a_plugin_may_use_the_registry_as_it_loads(site, source, imported_first):
    site.write("wrapper", source)
    if imported_first:
        importlib.import_module("plugin_wrapper")
    assert default_registry().problems == []
    assert "mine" in default_registry().names("rmsnorm")


def test_options_come_from_the_command_line(site, capsys):
    site.write("tiled", options("tile: int = 64; sizes: list[int] | None = None"))
    main(["train", "plugins.tiled.tile=128", "--cfg", "job", "-p", "plugins.tiled"])
    assert "tile: 128" in capsys.readouterr().out


def test_an_unknown_option_is_refused_by_name(site):
    site.write("tiled", options("tile: int = 64"))
    assert default_registry().options("tiled", {"tiled": {"tile": 8}}).tile == 8
    with pytest.raises(orthotrain.UsageError, match=r"plugins\.tiled\.tyle is not an option"):
        default_registry().options("tiled", {"tiled": {"tyle": 8}})
