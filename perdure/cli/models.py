"""Commands for the catalogue of models."""

from typing import Annotated

import typer

from perdure.cli.connection import connect
from perdure.cli.output import AsJson, emit_list, say
from perdure.errors import Invalid

app = typer.Typer()


@app.command()
def models(
    search: Annotated[str, typer.Argument(metavar="[MODEL]", help="A part of a name, or any provider/name.")] = "",
    context_window: Annotated[int | None, typer.Option(help="Set the most tokens that MODEL reads.")] = None,
    max_output: Annotated[int | None, typer.Option(help="Set the most tokens that MODEL writes.")] = None,
    cache_read: Annotated[float | None, typer.Option(help="Set its dollars per million cached tokens read.")] = None,
    cache_write: Annotated[float | None, typer.Option(help="Set its dollars per million tokens cached.")] = None,
    as_json: AsJson = False,
) -> None:
    """List models with their limits and prices, or set a model's limits."""
    limits = {"context_window": context_window, "max_output": max_output}
    given = {**limits, "cache_read": cache_read, "cache_write": cache_write}
    api = connect()
    if changes := {name: value for name, value in given.items() if value is not None}:
        if "/" not in search:
            raise Invalid("Name the model, as in `perdure models ollama/qwen3 --context-window 32768`.")
        free = {"model": search, "input": 0, "output": 0} if search.startswith("ollama/") else None
        if (price := next((found for found in api.items("/prices") if found["model"] == search), free)) is None:
            raise Invalid(f"These are kept beside a price. First run `perdure price {search} INPUT OUTPUT`.")
        api.send("PUT", "/prices", price | changes)
        if not as_json:
            say(f"Changed {search}.")
    columns = {
        "model": "model",
        "window": lambda model: _figure(model["context_window"]),
        "max output": lambda model: _figure(model["max_output"]),
        "$ in": lambda model: _figure(model["input"]),
        "$ out": lambda model: _figure(model["output"]),
        "takes": lambda model: ", ".join(model["parameters"]),
    }
    emit_list(api.items("/models", search=search), as_json, columns, "No listed model has such a name.")


def _figure(value: float | None) -> str:
    return "?" if value is None else f"{value:,.10g}"
