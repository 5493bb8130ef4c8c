"""Draws a detector's boxes on a photo."""

from collections.abc import Sequence

from PIL import Image, ImageColor, ImageDraw, ImageFont

from pydelegate.vision.detector import Detection

_GOLDEN_ANGLE = 137.5  # degrees of hue, which keeps classes with near numbers apart
_LONGEST_CAPTION = 40


def draw_boxes(photo: Image.Image, detections: Sequence[Detection]) -> Image.Image:
    """Draw the boxes on a copy of the photo, the best on top. Lines and letters grow with the photo."""
    result = photo.copy()
    draw, line = ImageDraw.Draw(result), max(round(max(photo.size) / 250), 1)
    font = ImageFont.load_default(max(6 * line, 11))
    for detection in reversed(detections):
        draw.rectangle([round(edge) for edge in detection.box], outline=_colour(detection), width=line)
    for detection in reversed(detections):
        caption = f"{' '.join(detection.label[:_LONGEST_CAPTION].split())} {detection.score:.2f}"
        width = draw.textlength(caption, font) + 2 * line
        height = draw.textbbox((0, 0), "Ag", font)[3] + line
        # Above the box, unless that is off the photo.
        left, top = max(min(detection.box[0], photo.width - width), 0), max(detection.box[1] - height, 0)
        draw.rectangle((left, top, left + width, top + height), fill=_colour(detection))
        draw.text((left + line, top), caption, fill="black", font=font)
    return result


def _colour(detection: Detection) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsl({(detection.index + 1) * _GOLDEN_ANGLE % 360:.0f}, 95%, 62%)")
