"""The file that `gate.accept` names: known culprits, and the checks that must go on running."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthotrain.errors import UsageError
from orthotrain.files import read_json
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Omitted, Result
from orthotrain.gates.engine.settings import Settings, describe, includes, singles

NO_LONGER_RUN = {"checks": "no longer run"}  # the culprit of checks that are lost
_HOW_TO_WRITE = "Add gate.write_accept=true, or write_accept=True in Python, to write it."


@dataclass(frozen=True)
class Accepted:
    subject: str
    culprits: list[Settings]
    ran: dict[str, Settings]  # each check's settings, by its name

    @classmethod
    def read(cls, path: Path) -> "Accepted":
        """Read a file that `write` wrote, or a gates.json."""
        if not path.exists():
            raise UsageError(f"gate.accept={path} doesn't exist.\n{_HOW_TO_WRITE}")
        content = read_json(path)
        try:
            culprits = [{**one} for one in (*content["culprits"], *content.get("accepted", ()))]
            checks = [x for x in content.get("checks", ()) if x.get("status") != "skipped"]
            ran = {str(x["name"]): {**x.get("settings", {})} for x in checks}
        except (KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"gate.accept={path} is not a file of known culprits, such as "
                f'{{"culprits": [{{"checkpoint": "on"}}]}}.\nName another file. {_HOW_TO_WRITE}'
            ) from error
        return cls(content.get("subject", ""), [x for x in culprits if x != NO_LONGER_RUN], ran)

    @classmethod
    def of(cls, subject: str, culprits: list[Settings], results: list[Result]) -> "Accepted":
        ran = {x.check.name: x.check.settings for x in results if x.status != "skipped"}
        return cls(subject, _as_json(culprits), _as_json(ran))

    def write(self, path: Path) -> None:
        """One culprit or check on each line, so that a change reads well in a diff."""

        def lines(items: list[Any]) -> str:
            return "[" + ",".join(f"\n  {json.dumps(item)}" for item in items) + "\n ]"

        checks = [{"name": name, "settings": settings} for name, settings in self.ran.items()]
        partial = path.with_name(f".{path.name}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(
                f'{{\n "subject": {json.dumps(self.subject)},\n'
                f' "culprits": {lines(self.culprits)},\n "checks": {lines(checks)}\n}}\n'
            )
            partial.replace(path)
        except OSError as error:
            raise UsageError(f"gate.accept={path} can't be written: {error}.") from error

    def knows(self, culprit: Settings) -> bool:
        """Whether it is a known culprit, or a known one that now needs a further setting."""
        found = _as_json(culprit)
        return any(includes(found, known) if known else not found for known in self.culprits)

    def lost(self, results: list[Result], *, narrowed: bool) -> Iterator[Result]:
        """A failure for each check that used to run and doesn't now.

        Larger combinations are planned from the results, so one that is missing counts only by its
        settings. If the gate was `narrowed` to a few checks, missing ones don't count.
        """
        ran = [x.check for x in results if x.status != "skipped"]
        names = {check.name for check in ran}
        varied = {describe(one) for check in ran for one in singles(_as_json(check.settings))}
        skipped = {x.check.name: x.reason for x in results if x.status == "skipped"}
        for name, settings in self.ran.items():
            is_covered = settings and all(describe(one) in varied for one in singles(settings))
            if name in skipped or not (name in names or is_covered or narrowed):
                why = skipped.get(name) or skipped.get(name.partition("=")[0], "it isn't planned")
                reason = f"it used to run, and is now skipped: {why}"
                yield Result(Omitted({}, name, reason), "failed", reason=reason)


def load_accepted(gate: GateConfig, subject: str, folder: Path | None) -> Accepted | None:
    """What `gate.accept` holds, or None if there is nothing to hold this gate to."""
    if gate.accept is None:
        return None
    path = Path(gate.accept)
    if folder and path.resolve() == (folder / "gates.json").resolve():
        raise UsageError(
            f"This gate would replace gate.accept={path}, and so accept whatever it finds.\n"
            "Copy the file out of the gate's folder."
        )
    if gate.write_accept and not path.exists():
        return None
    accepted = Accepted.read(path)  # this also keeps write_accept from replacing another file
    if gate.write_accept:
        return None
    if accepted.subject not in ("", subject):
        raise UsageError(
            f"gate.accept={path} is for {accepted.subject}, and this gate is of {subject}.\n"
            f"Name another file. {_HOW_TO_WRITE}"
        )
    return accepted


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
