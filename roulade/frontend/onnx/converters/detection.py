"""Operators on the boxes of object detectors."""

import math

from .... import ops
from ....errors import ModelError
from ....ir import Size, Value
from ..partial_evaluation import measured
from ..registry import converts, one_of


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Each trip picks the best candidate that is left, for every class of every image at once."""
    if boxes.rank != 3 or scores.rank != 3:
        raise ModelError(f"the boxes {boxes.type} and the scores {scores.type} must have rank 3")
    if limit is None or 0 in scores.shape:
        return ops.full((0, 3), 0, "int64")
    passes = ~ops.is_nan(scores) if score_threshold is None else scores > score_threshold
    image, kind, box, left = _candidates(passes)
    ranks = ops.take(scores, [image, kind, box])
    corners = [ops.take(ops.select(boxes, -1, k), [image, box]) for k in range(4)]
    sides = zip(corners[:2], corners[2:], strict=True)
    ends = [(a - b / 2, a + b / 2) if center_point_box else (a, b) for a, b in sides]
    lows, highs = ([pick(*pair) for pair in ends] for pick in (ops.minimum, ops.maximum))
    areas = (highs[0] - lows[0]) * (highs[1] - lows[1])
    threshold = 0 if iou_threshold is None else ops.reshape(iou_threshold, ())
    places = ops.positions(left.shape, -1)

    def step(_: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        (left,) = carried
        top = ops.max_of(ops.where(left, ranks, -math.inf), -1, keep=True)
        is_top = left & ops.equal(ranks, top)
        best = ops.min_of(ops.where(is_top, places, left.shape[-1] - 1), -1, keep=True)

        def own(x: Value) -> Value:
            return ops.take_along(x, best, -1)

        height, width = (
            ops.relu(ops.minimum(high, own(high)) - ops.maximum(low, own(low)))
            for low, high in zip(lows, highs, strict=True)
        )
        overlaps = height * width / (areas + own(areas) - height * width) > threshold
        after = left & ~overlaps & ~ops.equal(places, best)
        return ops.max_of(after), [after], [ops.select(ops.where(own(left), own(box), -1), 1, 0)]

    _, (picked,) = ops.while_loop(step, ops.max_of(left), [left], limit)
    found = ops.nonzero(ops.swap_axes(picked) >= 0)
    row, trip = ops.select(found, 1, 0), ops.select(found, 1, 1)
    groups = (ops.take(ops.ravel(x), row) for x in (image, kind))
    return ops.stack([*groups, ops.take(picked, [trip, row])], 1)


def _candidates(passes: Value) -> tuple[Value, Value, Value, Value]:
    """A row for each class of each image that has candidates, as long as the longest.

    Gives the row's image and class, its boxes in order, and which of them are not padding.
    """
    _, kinds, boxes = passes.shape
    counts = ops.cast(ops.ravel(ops.sum_of(ops.cast(passes, "int32"), -1)), "int64")
    group, found = ops.nonzero(counts), ops.ravel(ops.nonzero(ops.ravel(passes)))
    count = ops.take(counts, group)
    places = ops.arange(ops.data_dim(ops.maximum(ops.max_of(counts), 0)))
    at = ops.cumulative("sum", count, 0, exclusive=True) + ops.minimum(places, count - 1)
    box = ops.take(found, at) - group * boxes
    return group / kinds, ops.fmod(group, kinds), box, places < count


@converts("RoiAlign", before=16)
def roi_align_without_shift(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    corners = ops.widened(rois) * spatial_scale
    return _roi_align(x, corners, images, mode, (output_height, output_width), sampling_ratio, 1)


@converts("RoiAlign", since=16)
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    shift, least = one_of(
        "coordinate_transformation_mode",
        coordinate_transformation_mode,
        half_pixel=(0.5, -math.inf),
        output_half_pixel=(0, 1),
    )
    corners = ops.widened(rois) * spatial_scale - shift
    return _roi_align(
        x, corners, images, mode, (output_height, output_width), sampling_ratio, least
    )


def _roi_align(
    x: Value,
    corners: Value,
    images: Value,
    mode: str,
    bins: tuple[int, int],
    ratio: int,
    least: float,
) -> Value:
    """The terms of the interpolation are [box, row, column, *samples, *neighbours, channel]."""
    is_mean = one_of("mode", mode, avg=True, max=False)
    indices, weights, counts, present = [], [], [], []
    each = corners.shape[0], *[1] * 6
    for k, extent in enumerate(x.shape[2:]):
        start, end = (ops.reshape(ops.select(corners, 1, i - k), each) for i in (1, 3))
        width = ops.maximum(end - start, least) / bins[k]
        count = ops.as_value(ratio, width.dtype) if ratio > 0 else ops.apply("ceil", width)
        most: Size = ratio or measured(ops.maximum(ops.cast(ops.max_of(count), "int64"), 1))
        shape = 1, *bins, most, most, 2, 2
        bin_, sample, side = (ops.cast(ops.positions(shape, k + i), width.dtype) for i in (1, 3, 5))
        at = start + bin_ * width + (sample + 0.5) * width / ops.maximum(count, 1)
        near = ops.clamp(at, 0, ops.as_value(extent - 1, at.dtype))
        place = ops.floor(near) + side
        counted = (at >= -1) & (at <= extent)
        indices.append(ops.cast(ops.minimum(place, extent - 1), "int64"))
        weights.append(ops.where(counted, 1 - ops.absolute(place - near), 0))
        counts.append(ops.relu(count))
        present.append(sample < count)
    table = ops.widened(ops.move_axis(x, 1, -1))
    read = ops.take(table, [ops.reshape(images, each), *indices], wrap=False)
    terms = read * ops.unsqueeze(weights[0] * weights[1], -1)
    exists, total = ops.unsqueeze(present[0] & present[1], -1), counts[0] * counts[1]
    total = ops.reshape(ops.broadcast_to(total, each), each[:4])
    if is_mean:
        y = ops.sum_of(ops.where(exists, terms, 0), range(3, 7)) / ops.maximum(total, 1)
    else:
        y = ops.where(total > 0, ops.max_of(ops.where(exists, terms, -math.inf), range(3, 7)), 0)
    return ops.cast(ops.move_axis(y, -1, 1), x.dtype)
