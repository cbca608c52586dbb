"""Whisper in int8 after `optimize_`, beside CTranslate2's int8."""

import shutil
import subprocess
import tempfile
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import torch
from harness import (
    ROUNDS,
    at_least,
    folder_or_temporary,
    in_own_process,
    in_turns,
    kept,
    own_process,
    print_table,
    print_targets,
    seconds_of,
    turn,
)
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import AutoModelForSpeechSeq2Seq, WhisperFeatureExtractor

import tsquant

MODEL = "openai/whisper-base"
OURS, PEER = "tsquant int8, `optimize_`", "CTranslate2 int8"
WHOLE, ENCODER = "Whole clip", "Encoder"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MAX_TOKENS = 224  # This is half of the decoder's positions, at which CTranslate2 stops.
SCRIPT = (
    "The ferry left at dawn with eleven passengers, two bicycles and a crate of lemons. By noon "
    "the wind had turned, and the captain, who distrusted forecasts, steered for the nearer "
    "island. There the passengers found a small hotel, a closed museum and a beach of black "
    "stones. They played cards until the evening, when the rain stopped and the sea grew calm "
    "again. The next morning they sailed on, and reached the city in time for the market, where "
    "the lemons were sold before anyone had finished breakfast."
)


def spoken_features():
    """Returns Whisper's input for the first 30 s of the script, as espeak-ng reads it."""
    extractor = WhisperFeatureExtractor.from_pretrained(MODEL)
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        voice = ("-v", "en-us", "-s", "160")
        subprocess.run(["espeak-ng", *voice, "-w", file.name, SCRIPT], check=True)
        rate, samples = wavfile.read(file.name)
    samples = resample_poly(samples / 2**15, extractor.sampling_rate, rate)
    assert len(samples) >= extractor.n_samples, "the speech is shorter than 30 s"
    return extractor(samples, sampling_rate=extractor.sampling_rate).input_features


class Tsquant:
    def __init__(self, features):
        self._model = AutoModelForSpeechSeq2Seq.from_pretrained(MODEL, dtype=torch.float32)
        tsquant.quantize_(self._model)
        tsquant.optimize_(self._model)
        self._features = torch.from_numpy(features)

    @torch.no_grad()
    def encode(self):
        self._model.get_encoder()(self._features)

    def transcribe(self, limit):
        options = {"language": "en", "task": "transcribe", "do_sample": False, "num_beams": 1}
        ids = self._model.generate(self._features, max_new_tokens=limit, **options)[0].tolist()
        return [each for each in ids if each < self._model.generation_config.eos_token_id]


class CTranslate2:
    def __init__(self, features, folder, threads):
        import ctranslate2

        self._model = ctranslate2.models.Whisper(
            str(folder), compute_type="int8", intra_threads=threads
        )
        self._features = ctranslate2.StorageView.from_array(features)
        self._array = features  # The view does not own its memory.

    def encode(self):
        self._model.encode(self._features)

    def transcribe(self, limit):
        # Whisper's convention is to generate at most half of `max_length`.
        results = self._model.generate(self._features, [PROMPT], beam_size=1, max_length=2 * limit)
        return results[0].sequences_ids[0]


def convert(folder):
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(MODEL).convert(str(folder), quantization="int8")


def seconds_in_turn(engine, method, *arguments):
    return turn(partial(seconds_of, partial(getattr(engine, method), *arguments)))


class Remote:
    """Holds CTranslate2 in a process of its own.

    OpenMP stops spinning when a process has more threads than cores, so two engines in one process
    would slow each other down, even when one is idle.
    """

    def __init__(self, pool, *arguments):
        self._pool = pool
        pool.submit(self._start, *arguments).result()

    def call(self, function, *arguments):
        """Returns `function(engine, *arguments)`, as computed in the other process."""
        return self._pool.submit(self._call, function, *arguments).result()

    @classmethod
    def _start(cls, *arguments):
        cls._engine = CTranslate2(*arguments)

    @classmethod
    def _call(cls, function, *arguments):
        return function(cls._engine, *arguments)


def run(keep: Path | None = None, rounds: int = ROUNDS):
    """Whisper on 30 s of speech. A later run takes CTranslate2's model from the folder --keep."""
    if not shutil.which("espeak-ng"):
        print("Speech is not measured: it needs the program espeak-ng.")
        return
    features = spoken_features()
    with folder_or_temporary(keep) as folder, own_process() as pool:
        path = kept(folder / Path(MODEL).name / "ctranslate2", partial(in_own_process, convert))
        ours, peer = Tsquant(features), Remote(pool, features, path, torch.get_num_threads())

        def transcripts(limit):
            return ours.transcribe(limit), peer.call(CTranslate2.transcribe, limit)

        # Both stop at the length of the shorter transcript, so that they do the same work.
        count = min(map(len, transcripts(MAX_TOKENS)))
        tokens = transcripts(count)
        assert all(len(each) == count for each in tokens), "the token counts differ"
        ours.encode()  # The first call of each kind records.
        cases = {WHOLE: ("transcribe", count), ENCODER: ("encode",)}
        timers = {OURS: partial(seconds_in_turn, ours), PEER: partial(peer.call, seconds_in_turn)}
        measures = {
            (who, case): partial(timer, *call)
            for case, call in cases.items()
            for who, timer in timers.items()
        }
        seconds = in_turns(measures, rounds)
    print_table(
        [Path(MODEL).name, *(f"{case}, s" for case in cases), "Tokens"],
        [[who, *(f"{seconds[who, case]:.2f}" for case in cases), count] for who in timers],
    )
    speedup = seconds[PEER, WHOLE] / seconds[OURS, WHOLE]
    agreement = SequenceMatcher(None, *tokens, autojunk=False).ratio()
    print_targets(
        [
            at_least("Speed, against CTranslate2", speedup, 1.2),
            at_least("Tokens shared with CTranslate2's transcript", agreement, 0.9, "{:.0%}"),
        ]
    )
