"""How libraries of format 2 differ from today's: they have one method, and no settings."""

from typing import Any

NAMES: dict[str, str | None] = dict.fromkeys(("copy_state", "configure_context"))


def upgrade(description: dict[str, Any]) -> None:
    own = {name: description.pop(name) for name in ("sizes", "inputs", "outputs", "signature")}
    description["methods"] = [{"name": "", "own_sites": [0, len(description["sites"])], **own}]
    description["provenance"] = {"": description.get("provenance") or {}}
    for place, spec in enumerate(description["state"]):
        spec.setdefault("name", f"state_{place}")
