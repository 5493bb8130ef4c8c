"""What a layer reads and writes. Allocation and scheduling go by this alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Conv, Elementwise, Layer
from pydelegate.compiler.ir.views import View


def reads(layer: Layer, with_spare_surfaces: bool = True) -> list[View]:
    views = [layer.source]
    if isinstance(layer, Conv | Elementwise) and layer.post.second:
        second = layer.post.second.view
        views.append(_with_spare_surfaces(layer, second) if with_spare_surfaces else second)
    if isinstance(layer, Conv):
        computed = (layer.weights.source, layer.post.bs and layer.post.bs.addend)
        views += [view for view in computed if isinstance(view, View)]
    return views


def writes(layer: Layer) -> View:
    """Return what a layer writes, with the surfaces that pad a convolution's last group of kernels."""
    return _with_spare_surfaces(layer, layer.output)


def table_of(layer: Layer) -> NDArray[np.int16] | None:
    return layer.post.table if isinstance(layer, Conv | Elementwise) else None


def with_views(layer: Layer, changed: Callable[[View], View]) -> Layer:
    """Return the layer with a change made to every view that it reads or writes."""
    changes: dict[str, Any] = {"source": changed(layer.source), "output": changed(layer.output)}
    if isinstance(layer, Conv | Elementwise):
        post = layer.post
        if post.second:
            post = replace(post, second=replace(post.second, view=changed(post.second.view)))
        if post.bs and isinstance(post.bs.addend, View):
            post = replace(post, bs=replace(post.bs, addend=changed(post.bs.addend)))
        changes["post"] = post
    if isinstance(layer, Conv) and isinstance(layer.weights.source, View):
        changes["weights"] = replace(layer.weights, source=changed(layer.weights.source))
    return replace(layer, **changes)


def _with_spare_surfaces(layer: Layer, view: View) -> View:
    if isinstance(layer, Conv) and layer.written_atoms > view.atoms:
        return view.channel_range(0, layer.written_atoms * view.lanes)
    return view
