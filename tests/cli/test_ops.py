import re

from orthotrain import Registry
from orthotrain.cli import main
from tests.registry.installing import offering


def rows(capsys, *arguments):
    main(["ops", "--device=cpu", *arguments])
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[3:]]


def test_it_lists_every_implementation_and_marks_one_of_each_op_as_auto(capsys):
    listed, registry = rows(capsys), Registry()
    offered = [[one.op, one.name] for one in registry.implementations]
    assert sorted(row[:2] for row in listed) == sorted(offered)
    assert [row[0] for row in listed if row[3] == "yes, auto"] == list(registry.ops)
    sdpa = next(row for row in listed if row[1] == "sdpa")
    assert sdpa[3:] == ["at p=0", "its kernels draw their own masks"]


def test_it_says_why_not(site, capsys):
    site.write(
        "acme",
        offering(
            'Implementation("rmsnorm", "gpu", rmsnorm, devices=["cuda"])',
            'Implementation("rmsnorm", "half", rmsnorm, dtypes=[torch.float16])',
            'Implementation("rmsnorm", "lazy", "absent:rmsnorm")',
            'Implementation("rmsnorm", "picky", rmsnorm, declines=lambda request: "[red]no[/x]")',
        ),
    )
    verdicts = {row[1]: row[3:] for row in rows(capsys) if row[2] == "acme"}
    assert verdicts == {
        "gpu": ["no", "it runs on cuda, not cpu"],
        "half": ["no", "it doesn't take float32"],
        "lazy": ["no", "its plugin raised ModuleNotFoundError: No module named 'absent'"],
        "picky": ["no", "[red]no[/x]"],
    }
    assert ["rmsnorm", "half", "acme", "yes"] in rows(capsys, "--precision=fp16")
