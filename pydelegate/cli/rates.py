"""Measures how many frames a second a run reaches, and where each frame's time goes."""

from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

from pydelegate.vision.pictures import Frame, Picture


class StepTimes(NamedTuple):
    """The seconds that one picture took in each step."""

    converting: float
    inference: float


class FrameRates:
    """Counts frames, and no photos. The first frame waits for the source and the device, so it only counts alone."""

    def __init__(self) -> None:
        self.frames = 0  # that have a result
        self._read = self._live = 0
        self._waiting = self._converting = self._inference = 0.0
        self._started = self._ended = 0.0

    def watch(self, pictures: Iterator[Picture]) -> Iterator[Picture]:
        """Pass the pictures on, and time the wait for each."""
        asked = perf_counter()
        for picture in pictures:
            if isinstance(picture, Frame):
                self._waiting += perf_counter() - asked if self._read else 0.0
                self._read += 1
                self._live += picture.is_live
            yield picture
            asked = perf_counter()

    def end_start_up(self) -> None:
        """Start the clock, as if the frame that has just been read had been asked for only now."""
        self._started = perf_counter() - self._waiting

    def count_result(self, picture: Picture, times: StepTimes) -> None:
        if not isinstance(picture, Frame):
            return
        if self.frames == 1:
            self._converting = self._inference = 0.0
        self.frames += 1
        self._converting += times.converting
        self._inference += times.inference
        self._ended = perf_counter()

    def figures(self) -> dict[str, float]:
        counted = max(self.frames - 1, 1)
        seconds = self._ended - self._started if self.frames > 1 else self._converting + self._inference
        return {
            "frames_per_second": counted / seconds,
            "waiting_ms": 1e3 * self._waiting / max(self._read - 1, 1),
            "converting_ms": 1e3 * self._converting / counted,
            "inference_ms": 1e3 * self._inference / counted,
            "dropped": self._read - self.frames if self._live else 0,
        }

    def __str__(self) -> str:
        figures = self.figures()
        frames = "1 frame" if self.frames == 1 else f"{self.frames} frames"
        dropped = f"; {figures['dropped']} more were dropped" if figures["dropped"] else ""
        return (
            "{frames}, {frames_per_second:.1f} a second; each took {waiting_ms:.2f} ms waiting for the source, "
            "{converting_ms:.2f} ms converting and {inference_ms:.2f} ms in inference"
        ).format(frames=frames, **figures) + dropped
