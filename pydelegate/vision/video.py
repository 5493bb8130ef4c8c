"""Decodes video with PyAV: a file, a pipe, a camera or a network stream."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from io import BufferedReader
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from pydelegate.errors import InputError
from pydelegate.frames import FrameFormat
from pydelegate.vision.pictures import Frame, FramePixels
from pydelegate.vision.pipes import PipeReader

Location = Path | str  # a file, or a stream's URL

_NETWORK_TIMEOUT_S = 10
_USUAL_RATE = 25  # frames a second, for a stream that states none
_LIVE_DECODING_THREADS = 3  # each one delays a frame by one more
_MOST_LAG_S = 1  # of a live stream's decoding
# A pipe brings a recording if, within this long, its video gets this far ahead of the clock.
_LISTENING_S, _RECORDING_LEAD_S = 1, 3
# These stand among the packets and frames, wherever some are left out.
_DAMAGE, _LAG = "is damaged", "is too much to decode in real time"


class Video:
    """A source's first video stream. A frame that is known to be damaged is left out, as is all that depends on it."""

    def __init__(
        self,
        location: Location,
        live: bool | None,
        on_damage: Callable[[str], None],
        stream: BufferedReader | None = None,
        is_camera: bool = False,
    ) -> None:
        """Open `location`, or read from `stream` if it is open already. Where `live` is None, the source decides."""
        self._name, self._on_damage = _without_password(location), on_damage
        self._av, opened_at = _import_av(self._name), monotonic()
        self._pipe = PipeReader(stream) if stream and not stream.seekable() else None
        with self._interruptible():
            self._container = self._open(location, self._pipe or stream, is_camera)
        self._video = self._container.streams.best("video")
        # FFmpeg takes any text file for an animation of a terminal.
        if self._video is None or self._video.codec_context is None or self._container.format.name == "tty":
            self._container.close()
            raise InputError(f"{self._name} is not a readable JPEG, PNG or other photo, and holds no video")
        self._is_mp4 = "mp4" in self._container.format.name
        self._period = 1 / float(self._video.guessed_rate or _USUAL_RATE)
        self._packets = self._demultiplex()
        self._failure = ""  # why the packets ended before the source did
        if live is None and self._pipe:
            live = self._arrives_in_real_time(opened_at)
        elif live is None:
            live = is_camera or (isinstance(location, str) and not self._container.duration)
        self._is_live = live

    def frames(self) -> Iterator[Frame]:
        """Yield the frames, and then close the source."""
        number, last_time, has_gaps = 0, -self._period, False
        try:
            for decoded in self._decode():
                if isinstance(decoded, str):
                    if number or not self._is_live:  # a live stream is usually joined between two key frames
                        self._on_damage(f"{self._name} {decoded} near frame {number + 1}, so some frames are left out")
                    has_gaps = True
                    continue
                time_s, step = self._time_of(decoded), 1
                if time_s is not None:
                    # Frames that were lost cannot be counted, but the timestamps tell how many they were.
                    step = max(round((time_s - last_time) / self._period), 1) if has_gaps else 1
                    last_time = time_s
                number += step
                yield Frame(self._name, number, time_s, self._is_live, partial(_upright_pixels, decoded))
        finally:
            self._video.codec_context.flush_buffers()  # its threads must not wait for the GIL while it is freed
            self._container.close()
        if not number and self._pipe and self._is_mp4:
            raise InputError(
                f"{self._name} is an MP4 with its index at the end, which no pipe can bring; name its file"
            )
        if self._failure:
            raise InputError(f"cannot read {self._name} after frame {number}: {self._failure}")
        if not number:
            raise InputError(f"{self._name} holds no frames that can be decoded")

    def _interruptible(self) -> AbstractContextManager[None]:
        return self._pipe.deferring_ctrl_c() if self._pipe else nullcontext()

    def _time_of(self, decoded: Any) -> float | None:
        if decoded.pts is None:
            return None
        return round(float((decoded.pts - (self._video.start_time or 0)) * self._video.time_base), 6)

    def _open(self, location: Location, stream: object, is_camera: bool) -> Any:
        # Before release 19, which needs Python 3.11, PyAV fails on a title that is not UTF-8 unless it is told not to.
        lenient = {"metadata_errors": "replace"} if int(self._av.__version__.split(".")[0]) < 19 else {}
        open_container = partial(self._av.open, **lenient)
        try:
            if stream:
                return open_container(stream, "r")
            if isinstance(location, str):
                return open_container(location, timeout=_NETWORK_TIMEOUT_S, options={"rtsp_flags": "prefer_tcp"})
            # To FFmpeg, a name such as 12:30.mp4 would start with a protocol.
            return open_container(str(location.absolute()), format="v4l2" if is_camera else None)
        except self._av.FFmpegError as error:
            if isinstance(error, OSError) or isinstance(location, str):
                raise InputError(f"cannot open the video {self._name}: {error.strerror}") from None
            advice = "; raw frames need their format, such as --frames yuyv:640x480" if stream else ""
            raise InputError(
                f"{self._name} is not a readable JPEG, PNG or other photo, nor a whole video: {error.strerror}{advice}"
            ) from None

    def _demultiplex(self) -> Iterator[Any]:
        """Yield the packets, with _DAMAGE wherever the container is damaged."""
        packets = self._container.demux(self._video)
        while True:
            # A demultiplexer that skips over damage only logs it.
            with self._interruptible(), self._av.logging.Capture() as errors:
                try:
                    packet = next(packets, None)
                except self._av.FFmpegError as error:
                    packet, self._failure = None, error.strerror
            if errors or (packet is not None and packet.is_corrupt):
                yield _DAMAGE
            if packet is None:
                return
            if packet.size and not packet.is_corrupt:
                yield packet

    def _arrives_in_real_time(self, opened_at: float) -> bool:
        """Listen to a pipe for a moment, to tell a camera's stream from a recording. No packet is lost."""
        heard, until, is_live = [], monotonic() + _LISTENING_S, False
        for packet in self._packets:
            heard.append(packet)
            if len(heard) * self._period > monotonic() - opened_at + _RECORDING_LEAD_S:
                break
            if is_live := monotonic() > until:
                break
        self._packets = chain(heard, self._packets)
        return is_live

    def _decode(self) -> Iterator[Any]:
        """Yield the decoded frames, with the cause wherever some are left out."""
        decoder = self._video.codec_context
        # H.264's decoder only marks a damaged frame with this kind of threads, and MJPEG's only with this option.
        decoder.thread_type, decoder.thread_count = "FRAME", _LIVE_DECODING_THREADS if self._is_live else 0
        decoder.options = {"err_detect": "explode"} if decoder.name == "mjpeg" else {}
        needs_key_frame, lag_s, last_pts = False, 0.0, None
        for packet in chain(self._packets, [None]):
            lag_s = max(lag_s - self._period, 0)
            # Dropping decoded frames does not help where the decoder itself is too slow for a live stream.
            loss = _DAMAGE if packet is _DAMAGE else _LAG if self._is_live and lag_s > _MOST_LAG_S else None
            if needs_key_frame and (loss or packet is None or not packet.is_keyframe):
                continue
            started = monotonic()
            frames, is_damaged = self._intact_frames(None if loss else packet)  # None drains the decoder
            lag_s += monotonic() - started
            if loss == _DAMAGE:
                # The damage may start in the last packet, and draining can outrun the thread that would mark its frame.
                frames = [frame for frame in frames if frame.pts != last_pts]
            last_pts = None if loss or packet is None else packet.pts
            if needs_key_frame := bool(loss or is_damaged):
                decoder.flush_buffers()
                yield loss or _DAMAGE
            yield from frames

    def _intact_frames(self, packet: Any) -> tuple[list[Any], bool]:
        """Decode a packet. Returns the frames that come out before any damage, and whether there is damage."""
        try:
            frames = self._video.decode(packet)
        except self._av.FFmpegError:
            return [], True
        intact = next((position for position, frame in enumerate(frames) if frame.is_corrupt), len(frames))
        return frames[:intact], intact < len(frames)


def _import_av(name: str) -> Any:
    try:
        import av.logging
    except ImportError:
        raise InputError(
            f"{name} is not a readable JPEG, PNG or other photo, and video needs PyAV: pip install 'pydelegate[video]'"
        ) from None
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    logging.getLogger("libav").handlers = [logging.NullHandler()]  # or Python prints what we report in our own words
    return av


def _without_password(location: Location) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", location) if isinstance(location, str) else str(location)


def _upright_pixels(decoded: Any) -> FramePixels:
    """Convert a frame to RGB, turned and mirrored as a player shows it."""
    pixels = decoded.to_ndarray(format="rgb24")
    if (matrix := decoded.side_data.get("DISPLAYMATRIX")) is not None:
        # It takes the stored x and y to the shown x = ax + cy and y = bx + dy.
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return FrameFormat("rgb", pixels.shape[1], pixels.shape[0]), pixels
