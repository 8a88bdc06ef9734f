"""Speech and its phone timings from the espeak-ng library."""

import _ctypes
import ctypes
from typing import Any

import espeakng_loader
import numpy as np

# From espeak-ng's speak_lib.h.
_SYNCHRONOUS = 2
_PHONEME_EVENTS = 1
_UTF8 = 1
_RATE = 1
_PITCH = 3
_END_OF_LIST = 0
_PHONEME = 7
_STRESS_MARKS = "',%="


class _Event(ctypes.Structure):
    """This mirrors the library's own espeak_EVENT."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("message", ctypes.c_uint),
        ("text_position", ctypes.c_int),
        ("length", ctypes.c_int),
        ("milliseconds", ctypes.c_int),
        ("sample", ctypes.c_int),
        ("user_data", ctypes.c_void_p),
        ("phone", ctypes.c_char * 8),
    )


_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(_Event))


def speak(text: str, voice: str, words_per_minute: int, pitch: int) -> tuple[np.ndarray, int, list[tuple[float, str]]]:
    """Returns the samples, their rate, and each phone with its start in seconds."""
    chunks = []
    phones = []

    def collect(samples: Any, count: int, events: Any) -> int:
        if count > 0:
            chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        index = 0
        while (event := events[index]).type != _END_OF_LIST:
            if event.type == _PHONEME:
                phones.append((event.milliseconds / 1000, event.phone.decode(errors="ignore").lstrip(_STRESS_MARKS)))
            index += 1
        return 0

    # The library carries state from one sentence to the next. Loading it afresh makes a clip the same in any order.
    library = ctypes.CDLL(espeakng_loader.get_library_path())
    try:
        rate = library.espeak_Initialize(_SYNCHRONOUS, 0, espeakng_loader.get_data_path().encode(), _PHONEME_EVENTS)
        library.espeak_ng_SetRandSeed(ctypes.c_long(1))
        callback = _Callback(collect)
        library.espeak_SetSynthCallback(callback)
        library.espeak_SetVoiceByName(voice.encode())
        library.espeak_SetParameter(_RATE, words_per_minute, 0)
        library.espeak_SetParameter(_PITCH, pitch, 0)
        data = text.encode()
        library.espeak_Synth(data, ctypes.c_size_t(len(data) + 1), 0, 0, 0, _UTF8, None, None)
        library.espeak_Terminate()
    finally:
        _ctypes.dlclose(library._handle)
    return np.concatenate(chunks).astype(np.float32) / 32768, rate, phones
