"""Finding the mouth: a face detector on every few frames, and a crop low in the smoothed box."""

import functools
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from nanbench.bench.corpora.clip import MOUTH_SIZE

_DETECT_EVERY = 12
_MEDIAN_OF = 7
_DETECTION_HEIGHT = 288
# As shares of the face box: how far down the mouth lies, and the crop's side.
_MOUTH_DEPTH = 0.8
_CROP_SIDE = 0.6
# In a clip centred on the face, as LRS's are: the mouth's depth and the crop's side, as shares of the frame.
_CENTRED_DEPTH = 0.62
_CENTRED_SIDE = 0.4


@functools.cache
def _detector() -> Any:
    cv2.setNumThreads(1)  # each core already has a worker
    return cv2.CascadeClassifier(str(Path(cv2.__file__).with_name("data") / "haarcascade_frontalface_default.xml"))


def _mouth_box(frame: np.ndarray) -> tuple[float, float, float] | None:
    """Returns the centre and side of the crop, from the largest face."""
    shrink = max(1.0, frame.shape[0] / _DETECTION_HEIGHT)
    small = cv2.resize(frame, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA)
    smallest = min(small.shape) // 4
    faces = _detector().detectMultiScale(small, scaleFactor=1.1, minNeighbors=4, minSize=(smallest, smallest))
    if not len(faces):
        return None
    left, top, width, height = shrink * np.array(max(faces.tolist(), key=lambda face: (face[2], face)))
    return left + width / 2, top + _MOUTH_DEPTH * height, _CROP_SIDE * width


def track_mouth(frames: list[np.ndarray]) -> np.ndarray | None:
    """Returns (frames, 3): the centre and side of each frame's crop. Returns None if most looks find no face."""
    looks = range(0, len(frames), _DETECT_EVERY)
    found = {index: box for index in looks if (box := _mouth_box(frames[index]))}
    if 2 * len(found) < len(looks):
        return None
    boxes = np.array(list(found.values()))
    # A median drops the odd false face, and the jitter that would look like moving lips.
    firsts = np.clip(np.arange(len(boxes)) - _MEDIAN_OF // 2, 0, max(0, len(boxes) - _MEDIAN_OF))
    smooth = np.array([np.median(boxes[first : first + _MEDIAN_OF], axis=0) for first in firsts])
    return np.stack([np.interp(np.arange(len(frames)), list(found), values) for values in smooth.T], axis=1)


def centred_boxes(frames: list[np.ndarray]) -> np.ndarray:
    height, width = frames[0].shape
    return np.tile([width / 2, _CENTRED_DEPTH * height, _CENTRED_SIDE * width], (len(frames), 1))


def crop(frames: list[np.ndarray], boxes: np.ndarray) -> np.ndarray:
    patches = [
        cv2.getRectSubPix(frame, (round(side),) * 2, (x, y)) for frame, (x, y, side) in zip(frames, boxes, strict=True)
    ]
    return resize(patches)


def resize(frames: list[np.ndarray]) -> np.ndarray:
    method = cv2.INTER_AREA if frames[0].shape[0] > MOUTH_SIZE else cv2.INTER_LINEAR
    return np.stack([cv2.resize(frame, (MOUTH_SIZE, MOUTH_SIZE), interpolation=method) for frame in frames])
