"""Videos whose frames say which they are, and a classifier that reads that."""

import av
import numpy as np

from tests.support.image_models import echo_model

RATE, GROUP = 25, 10  # frames a second, and from one key frame to the next
CELLS = 16


def cell_classifier():
    """Its best class is the brightest of a picture's 4 by 4 cells."""
    return echo_model((1, 4, 4, 1), "uint8", 1.0)


def numbered_frame(number, width=64, height=64):
    """Noise, so that it takes some bytes, in which the cell `number % CELLS` is bright."""
    bright = np.kron(np.arange(CELLS).reshape(4, 4) == number % CELLS, np.ones((height // 4, width // 4), np.uint8))
    return 180 * bright + np.random.default_rng(number).integers(0, 60, (height, width), np.uint8)


def encoded(path, frames, codec="libx264"):
    """Write grey or RGB frames as a video, in the container of the path's suffix."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, RATE, {} if codec == "mjpeg" else {"sc_threshold": "0"})
        encoder = stream.codec_context
        encoder.gop_size, encoder.thread_count = GROUP, 1
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")))
        container.mux(stream.encode())
    return path
