"""Writes the generated part of docs/blocks.md."""

from pathlib import Path

from perdure.blocks import catalog, reference
from perdure.blocks.registry import Registry

PAGE = Path(__file__).parents[2] / "docs" / "blocks.md"
MARK = "<!-- What follows is generated from the blocks. -->\n"


def page():
    registry = Registry()
    registry.add(catalog)
    lines = []
    for entry in reference.entries(registry):
        lines += ["", f"## {entry.id}", "", entry.description, "", f"Effect: {entry.effect}.", ""]
        lines += ["| Pin | | Type | Default | Meaning |", "| --- | --- | --- | --- | --- |"]
        for name, *cells in reference.pins(entry):
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{name}`", *cells)) + " |")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
