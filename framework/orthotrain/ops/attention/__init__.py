"""Scaled dot-product attention, with the contract's dropout on its probabilities."""

from orthotrain.ops.attention import bounds, cases, properties, reference
from orthotrain.ops.contract import Op

OP = Op(
    name="attention",
    reference=reference.attention,
    check=reference.check,
    later_arguments=("window", "documents"),
    cases=cases.cases,
    properties=properties.properties,
    yardstick=bounds.yardstick,
    floors=bounds.floors,
    limits=bounds.limits,
    read_mask=properties.read_mask,
    pieces=bounds.pieces,
    workloads=cases.workloads,
)
