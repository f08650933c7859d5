"""A Matplotlib backend whose `show` makes a result of each figure."""

import builtins
from importlib import import_module

FigureCanvas = import_module("matplotlib.backends.backend_agg").FigureCanvasAgg


def show(*_: object, **__: object) -> None:
    # A process that the code has started has nowhere to show them.
    getattr(builtins, "_show_figures", lambda: None)()
