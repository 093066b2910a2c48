"""How figures look: on a screen, or in a paper."""

import contextlib
import itertools
import logging
import textwrap
from collections.abc import Hashable
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from torch_noiseinj.analysis.curves import Curve
from torch_noiseinj.augment import METHODS

COLUMN_WIDTH, PAGE_WIDTH = 3.25, 6.75  # inches, in ICML's two columns
_TITLE_LETTERS_PER_INCH = 13
# Grey for the plain model, then Okabe and Ito's colours, which the colour-blind can tell apart, and then three more.
_OKABE_ITO = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
_PALETTE = ["#555555", *_OKABE_ITO, "#7B3294", "#8C510A", "#A6B300"]
_MARKERS = "os^Dv<>hPX"
_DASHES = ["-", (0, (5, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (2, 1)), (0, (5, 1, 1, 1, 1, 1)), (0, (9, 2))]
# A curve that compares two methods belongs to neither, so it has a colour and a marker that no method has.
_NEUTRAL_COLOURS = ["#000000", "#8A8A8A", "#3F4F5F"]
_NEUTRAL_MARKERS = "dp*H8"


class Style(NamedTuple):
    """The sizes of a figure's fonts and lines, and whether it is for print."""

    is_paper: bool
    font: float  # the size of labels, in points
    scale: float  # of lines and markers
    dpi: int

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Return a context within which Matplotlib uses this style's fonts."""
        small_fonts = dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), self.font - 1)
        settings: Any = small_fonts | {"font.size": self.font, "axes.titlesize": self.font, "legend.frameon": False}
        if self.is_paper:  # STIX comes with Matplotlib, and looks like Times
            settings |= {"font.family": "STIXGeneral", "mathtext.fontset": "stix", "axes.linewidth": 0.6}
        return mpl.rc_context(settings)

    def finish_axes(self, axes: Axes, title: str) -> None:
        """Give a chart its title and a light grid, and remove the top and the right side of its frame."""
        axes.set_title(wrapped(title, 36 if self.is_paper else 52))
        axes.grid(alpha=0.25, lw=0.8 * self.scale)
        axes.spines[["top", "right"]].set_visible(False)

    def add_title(self, figure: Figure, title: str) -> None:
        """Put a title above the whole figure, except in print, where a caption takes its place."""
        if not self.is_paper:
            figure.suptitle(wrapped(title, int(_TITLE_LETTERS_PER_INCH * figure.get_figwidth())), fontsize=9)


STYLES = {
    "screen": Style(is_paper=False, font=9.5, scale=1, dpi=130),
    "paper": Style(is_paper=True, font=8.5, scale=0.75, dpi=300),
}


class Look(NamedTuple):
    """How one curve is drawn."""

    colour: str
    marker: str
    dashes: Any


class TrueTypeFigure(Figure):
    """A figure that embeds its fonts as TrueType, since publishers refuse Matplotlib's usual Type 3."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        logging.getLogger("fontTools").setLevel(logging.ERROR)  # under Hydra it would print a page for each font
        with mpl.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # Type 42 is TrueType
            super().savefig(*arguments, **options)


def literal(text: str) -> str:
    """Escape dollar signs, since Matplotlib would read what stands between two of them as a formula."""
    return text.replace("$", r"\$")


def wrapped(text: str, width: int) -> str:
    """Break text into lines of at most ``width`` letters, and escape it for Matplotlib."""
    return literal("\n".join(textwrap.fill(line, width) for line in text.split("\n")))


def colour_of(method: str) -> str:
    """Return the colour that a built-in method has in every figure, or empty text for a user's method."""
    return _PALETTE[METHODS.index(method) % len(_PALETTE)] if method in METHODS else ""


def marker_of(method: str) -> str:
    """Return the marker that a built-in method has in every figure, or empty text for a user's method."""
    return _MARKERS[METHODS.index(method) % len(_MARKERS)] if method in METHODS else ""


def looks(curves: list[Curve], style: Style) -> list[Look]:
    """Choose a colour, a marker and dashes for each curve of a chart.

    A method's first curve gets the method's own colour and marker, and its further curves get ones that no method in
    the chart has. The curves of one ``family``, which differ only in their formulation, look the same. Only in print do
    the dashes differ.
    """
    method_colours = {curve.series.method: colour_of(curve.series.method) for curve in curves}
    method_markers = {method: marker_of(method) for method in method_colours}
    spare_colours = itertools.cycle([c for c in _PALETTE[1:] if c not in method_colours.values()] or _PALETTE)
    spare_markers = itertools.cycle([m for m in _MARKERS if m not in method_markers.values()] or _MARKERS)
    by_family: dict[Hashable, Look] = {}
    for curve in curves:
        if curve.family not in by_family:
            # Popping uses up a method's own colour and marker. Those of a user's method are empty from the start.
            colour = method_colours.pop(curve.series.method, "") or next(spare_colours)
            marker = method_markers.pop(curve.series.method, "") or next(spare_markers)
            dashes = _DASHES[_MARKERS.index(marker) % len(_DASHES)] if style.is_paper else "-"
            by_family[curve.family] = Look(colour, marker, dashes)
    return [by_family[curve.family] for curve in curves]


def neutral_looks(curves: list[Curve]) -> list[Look]:
    """Choose looks in black and grey for curves that compare two methods. Their dashes differ on a screen too."""
    choices = map(Look, itertools.cycle(_NEUTRAL_COLOURS), itertools.cycle(_NEUTRAL_MARKERS), itertools.cycle(_DASHES))
    by_family = dict(zip(dict.fromkeys(curve.family for curve in curves), choices, strict=False))
    return [by_family[curve.family] for curve in curves]


def make_x_logarithmic(axes: Axes, low: float, high: float) -> None:
    """Give the axes a logarithmic x axis, with ticks that suit values from ``low`` to ``high``."""
    axes.set_xscale("log")
    if high < 100 * low:  # less than two decades have too few powers of ten for ticks
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())


def widen_y_axis(axes: Axes, below: float, above: float) -> None:
    """Extend the y axis at its ends by these shares of its length, whether its scale is linear or not."""
    scale = axes.yaxis.get_transform()
    low, high = scale.transform(np.array(axes.get_ylim()))
    axes.set_ylim(*scale.inverted().transform(np.array([low - below * (high - low), high + above * (high - low)])))
