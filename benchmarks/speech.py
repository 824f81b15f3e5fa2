"""Speech for the benchmarks, which the program espeak-ng reads out in several voices, with pauses and noise."""

import io
import itertools
import subprocess

import numpy
import soundfile

from benchmarks.texts import PROMPTS, UNSEEN_PROMPTS

VOICES = ("en-us", "en-gb+f3", "en-gb-scotland+m3", "en-us+f5", "en-029+m7")


def spoken(text, voice="en-us", rate=16000):
    wave = subprocess.run(["espeak-ng", "-v", voice, "--stdout", text], capture_output=True, check=True).stdout
    sound, own_rate = soundfile.read(io.BytesIO(wave), dtype="float32")
    length = round(len(sound) * rate / own_rate)
    return (numpy.fft.irfft(numpy.fft.rfft(sound), length) * length / len(sound)).astype(numpy.float32)


def recording(seconds, rate, seed, is_unseen):
    random, parts = numpy.random.default_rng(seed), []
    for text in itertools.cycle(UNSEEN_PROMPTS if is_unseen else PROMPTS):
        part = spoken(text, random.choice(VOICES), rate) * random.uniform(0.05, 1)
        part = numpy.pad(part, (int(random.uniform(0.2, 3) * rate), 0))
        parts.append(part + random.normal(0, 10 ** random.uniform(-4, -1.7), len(part)))
        if sum(map(len, parts)) >= seconds * rate:
            return numpy.concatenate(parts)[: seconds * rate].astype(numpy.float32)
