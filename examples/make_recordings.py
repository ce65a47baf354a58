"""Write simulated bearing vibration as WAV files: python make_recordings.py [OUTPUT_DIRECTORY]

`bearing/healthy` and `bearing/worn` are labeled recordings. In `snapshots`, a defect appears at file 20.
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import lfilter

SAMPLE_RATE = 16_000
DURATION_SECONDS = 0.5
SHAFT_FREQUENCY = 29.5
IMPACTS_PER_REVOLUTION = 3.58
RESONANCE_FREQUENCY = 3400


def simulate_recording(rng, defect_level):
    """Return shaft harmonics and noise, plus impacts of RMS `defect_level` that excite a resonance."""
    times = np.arange(round(DURATION_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    revolutions = SHAFT_FREQUENCY * rng.normal(1, 0.005) * times + rng.random()
    harmonics = sum(np.sin(2 * np.pi * order * revolutions) / order for order in (1, 2, 3))
    noise = lfilter([1], [1, -0.6], rng.normal(size=len(times)))
    impacts = np.diff(np.floor(IMPACTS_PER_REVOLUTION * revolutions), prepend=0).clip(0, 1)
    pole = 0.93 * np.exp(2j * np.pi * RESONANCE_FREQUENCY / SAMPLE_RATE)
    ringing = lfilter([1], np.poly([pole, pole.conjugate()]), impacts)
    return 0.02 * rng.normal(1, 0.03) * (harmonics + noise + defect_level * ringing / ringing.std())


def write_recordings(output_directory):
    rng = np.random.default_rng(0)
    defect_levels = {
        "bearing/healthy": np.zeros(52),
        "bearing/worn": np.linspace(0.8, 2.5, 6),
        "snapshots": np.append(np.zeros(20), np.linspace(1, 3, 10)),
    }
    for name, levels in defect_levels.items():
        directory = Path(output_directory, name)
        directory.mkdir(parents=True, exist_ok=True)
        for index, level in enumerate(levels):
            soundfile.write(directory / f"{index:03}.wav", simulate_recording(rng, level), SAMPLE_RATE)


if __name__ == "__main__":
    write_recordings(sys.argv[1] if len(sys.argv) > 1 else ".")
