"""`orthotrain replay`: repeats, by itself, the call that failed an audit or a preflight."""

import argparse

from orthotrain.errors import RunFailed
from orthotrain.gates.calls.replay import replay


def main(arguments: argparse.Namespace) -> None:
    path = arguments.file.expanduser()
    setting, measures = replay(
        path, implementation=arguments.implementation, device=arguments.device
    )
    for measure in measures:
        print(f"{'ok    ' if measure.holds else 'FAILED'}  {measure}")
    if not all(measure.holds for measure in measures):
        raise RunFailed(f"{setting} fails on this call.")
    if not measures:
        raise RunFailed("Nothing could be compared: the call's tensors aren't finite.")
    print(
        f"{setting} passes on this call alone. If it is the code that failed in the run, its fault "
        "depends on earlier calls or on timing."
    )
