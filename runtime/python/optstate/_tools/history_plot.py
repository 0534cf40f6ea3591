"""The picture of `optstate history --plot`."""

import importlib
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from .._results import refuse

_Row = dict[str, Any]
_MOST_NAMED = 5
_MOST_FIELDS = 12


def _matplotlib(part: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{part}")
    except ImportError:
        refuse("unsupported", "--plot", "it needs matplotlib; run `pip install matplotlib`")


def require_matplotlib() -> None:
    _matplotlib("figure")


def _line(rows: list[_Row]) -> list[tuple[float, float]]:
    return [(row["step"], row["norm"] or math.nan) for row in rows]


def _names_in(field: tuple[str, str], rows: list[_Row]) -> list[str]:
    return [row["name"] for row in rows if (row["entry"], row["field"]) == field]


def _draw_field(axes: Any, tensors: dict[str, list[_Row]], colours: dict[str, str]) -> None:
    lines = _matplotlib("collections").LineCollection(map(_line, tensors.values()))
    lines.set(color="0.75", linewidth=0.6)
    norms = [row["norm"] for rows in tensors.values() for row in rows if row["norm"]]
    if norms and max(norms) > 100 * min(norms):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.add_collection(lines)
    top_edge = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    for name, colour in colours.items():
        axes.plot(*zip(*_line(tensors[name]), strict=True), marker=".", color=colour, label=name)
        if bad := [row["step"] for row in tensors[name] if row["non_finite"]]:
            axes.plot(bad, [1] * len(bad), "x", color=colour, **top_edge)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.autoscale_view()
    axes.spines[["top", "right"]].set_visible(False)


def plot(history_json: str, file: Path) -> None:
    """A panel for each field, and a line for each tensor. Those that stand out have colours."""
    history = json.loads(history_json)
    fields: dict[tuple[str, str], dict[str, list[_Row]]] = defaultdict(lambda: defaultdict(list))
    for row in history["rows"]:
        fields[row["entry"], row["field"]][row["name"]].append(row)
    found = history["first_bad"] + history["jumps"]
    has_findings = {(row["entry"], row["field"]) for row in found}
    shown = sorted(fields, key=lambda field: field not in has_findings)[:_MOST_FIELDS]

    colours: dict[str, str] = {}
    # Names are text, whatever dollar signs they have.
    with _matplotlib("style").context({"text.parse_math": False}):
        figure = _matplotlib("figure").Figure((10, 0.6 + 2.4 * len(shown)), layout="constrained")
        panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
        for axes, field in zip(panels, (each for each in fields if each in shown), strict=True):
            # A NaN soon spreads to all layers, which must not crowd out the jumps.
            names = _names_in(field, history["first_bad"])[:2] + _names_in(field, history["jumps"])
            named = list(dict.fromkeys(names))[:_MOST_NAMED]
            own = {name: colours.setdefault(name, f"C{len(colours)}") for name in named}
            _draw_field(axes, fields[field], own)
            axes.set_title(": ".join(field), loc="left")
            axes.set_ylabel("norm")
            for row in history["first_bad"][:1]:
                axes.axvline(row["step"], color="red", linestyle=":", label="first NaN or inf")
            if names or history["first_bad"]:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        panels[-1].set_xlabel("step (grey: the other tensors; x: has NaN or inf)")
        figure.savefig(file, dpi=110)
