"""Long prompts with each kind of KV cache, beside llama.cpp."""

import random
from enum import StrEnum
from functools import partial
from pathlib import Path

import peers
import torch
import torch.nn.functional as F
import transformers
from generation import LLAMA, Stopwatch, Subject, generate
from harness import (
    LARGE_MODEL,
    ROUNDS,
    SMALL_MODEL,
    at_least,
    at_most,
    folder_or_temporary,
    in_own_process,
    in_turns,
    print_table,
    print_targets,
    seconds_of,
)

import tsquant
from tsquant.cli.texts import read_windows
from tsquant.cli.workloads import DECODE_TOKENS

CONTEXT, KL_WINDOWS, KL_TOKENS, PROMPTS = 4096, 2, 2048, 8
CACHES = {"float": None, "int8": "int8", "int4": "int4"}
PREFILL, DECODE = f"Prefill of {CONTEXT:,}", "Decode from there"
SPEED_TARGETS = {SMALL_MODEL: {PREFILL: 2.5, DECODE: 2}, LARGE_MODEL: {DECODE: 1.5}}
SIZE_TARGETS, KL_TARGETS = {"int8": 0.55, "int4": 0.32}, {"int8": 0.002, "int4": 0.03}
PLACES = ("harbour", "museum", "orchard", "tower", "bakery")


class Part(StrEnum):
    SPEED = "speed"
    QUALITY = "quality"
    RECALL = "recall"


class Continuations:
    """Generates from one prompt many times. The model reads the prompt only once."""

    def __init__(self, model, prompt):
        self._model, self._prompt = model, prompt
        output = generate(model, prompt, 1, do_sample=False, return_dict_in_generate=True)
        self._named = {k: v for k, v in output.items() if isinstance(v, transformers.Cache)}
        (self.cache,) = self._named.values()

    def after(self, more, count, **options):
        ids = torch.cat([self._prompt, more], 1)
        result = generate(self._model, ids, count, do_sample=False, **self._named, **options)
        self.cache.crop(self._prompt.shape[1] - self.cache.get_seq_length())
        return result[0, ids.shape[1] :]

    def decode_rate(self):
        self.after(self._prompt[:, :1], 1 + DECODE_TOKENS, streamer=(clock := Stopwatch()))
        return DECODE_TOKENS / (clock[-1] - clock[1])


def prefill_rate(model, prompt):
    return CONTEXT / seconds_of(partial(generate, model, prompt, 1, do_sample=False))


def time_together(subject, caches, rounds):
    """Returns the rate of each cache and case, and the bytes of each cache."""
    torch.manual_seed(0)
    cases, rates, sizes = SPEED_TARGETS.get(subject.name, [PREFILL, DECODE]), {}, {}
    for name in caches:
        model = subject.optimized(kv_cache=CACHES[name])
        prompt = torch.randint(1, model.config.vocab_size, (1, CONTEXT))
        (continuations := Continuations(model, prompt)).decode_rate()  # The first calls record.
        rates[name, PREFILL] = partial(prefill_rate, model, prompt)
        rates[name, DECODE] = continuations.decode_rate
        sizes[name] = sum(x.keys.nbytes + x.values.nbytes for x in continuations.cache.layers)
    if subject.llama_cpp:
        bench = partial(peers.LlamaBench, subject.llama_cpp, subject.gguf())
        rates[LLAMA, PREFILL] = bench(prompt=CONTEXT)
        rates[LLAMA, DECODE] = bench(steps=DECODE_TOKENS, context=CONTEXT)
    chosen = {key: rate for case in cases for key, rate in rates.items() if key[1] == case}
    return in_turns(chosen, rounds), sizes


def speed(subject, caches, rounds):
    rates, sizes = in_own_process(time_together, subject, caches, rounds)
    cases = list(dict.fromkeys(case for _, case in rates))
    megabytes = {who: f"{size / 1e6:.0f}" for who, size in sizes.items()}
    rows = [
        [who, *(f"{rates[who, case]:.1f}" for case in cases), megabytes.get(who, "")]
        for who in dict.fromkeys(who for who, _ in rates)
    ]
    print_table([f"{Path(subject.name).name}, tokens per second", *cases, "Cache, MB"], rows)
    for case, target in SPEED_TARGETS.get(subject.name, {}).items():
        if {("int8", case), (LLAMA, case)} <= rates.keys():
            speedup = rates["int8", case] / rates[LLAMA, case]
            yield at_least(f"{case}, int8 cache, against llama.cpp", speedup, target)
    for name, target in SIZE_TARGETS.items():
        if {name, "float"} <= sizes.keys():
            share = sizes[name] / sizes["float"]
            yield at_most(f"Size of the {name} cache, against bfloat16", share, target, "{:.3f}x")


@torch.no_grad()
def kl_from_float_cache(model, windows):
    """The model computes in float32, and reads all keys and values from its cache."""
    totals = dict.fromkeys(KL_TARGETS, 0)
    for window in windows:
        logs = {}
        for name, kv_cache in CACHES.items():
            tsquant.optimize_(model, kv_cache=kv_cache)
            logs[name] = model(window[None], use_cache=True).logits[0].log_softmax(-1)
        for name in totals:
            kl = F.kl_div(logs[name], logs["float"], log_target=True, reduction="batchmean")
            totals[name] += kl.item() / len(windows)
    return totals


def quality(subject, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.name)
    length = min(KL_TOKENS, tokenizer.model_max_length)
    windows = read_windows(text, tokenizer, KL_WINDOWS, length)
    for weights, load in (
        ("float", partial(peers.load_float, subject.name)),
        ("int4", partial(subject.eager, dtype=torch.float32)),
    ):
        for name, kl in kl_from_float_cache(load(), windows).items():
            measure = f"KL added by the {name} cache, with {weights} weights"
            yield at_most(measure, kl, KL_TARGETS[name], "{:.4f}")


def facts_found(subject, name, text):
    """Each prompt starts with the five-digit codes of five places, and each is then asked for."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.name)
    encode = partial(tokenizer.encode, return_tensors="pt")
    model, generator, found = subject.optimized(kv_cache=CACHES[name]), random.Random(0), 0
    for window in read_windows(text, tokenizer, PROMPTS, CONTEXT):
        codes = {place: str(generator.randrange(10**4, 10**5)) for place in PLACES}
        facts = encode("".join(f"\nThe code of the {x} is {code}.\n" for x, code in codes.items()))
        prompt = torch.cat([window[None, :100], facts, window[None, 100:]], 1)[:, :CONTEXT]
        continuations = Continuations(model, prompt)
        for place, code in codes.items():
            answer = continuations.after(encode(f"\nThe code of the {place} is"), 7)
            found += code in tokenizer.decode(answer)
    return found


def recall(subject, text):
    found = {name: facts_found(subject, name, text) for name in CACHES}
    style = f"{{}} of {PROMPTS * len(PLACES)}"
    yield "Facts found with the float cache", style.format(found["float"]), ""
    yield at_least("Facts found with the int8 cache", found["int8"], found["float"], style)
    yield "Facts found with the int4 cache", style.format(found["int4"]), ""


def run(
    llama_cpp: Path | None = None,
    text: Path | None = None,
    keep: Path | None = None,
    model: str | None = None,
    part: list[Part] | None = None,
    cache: list[str] | None = None,
    rounds: int = ROUNDS,
):
    """Prompts of 4,096 tokens. The options that `generation` has too mean the same here.

    Quality and recall need --text, which is the test split of WikiText-2, and by default run on the
    small model only. --cache can be repeated, and limits the caches that are timed.
    """
    names = [name for name in SPEED_TARGETS if not model or f"-{model}-" in name] or [model]
    with folder_or_temporary(keep) as folder:
        for name in names:
            subject, rows = Subject(name, folder, llama_cpp, "bfloat16"), []
            parts = part or ([Part.SPEED] if name == LARGE_MODEL else [*Part])
            if Part.SPEED in parts:
                rows += speed(subject, cache or [*CACHES], rounds)
            for each, measure in ((Part.QUALITY, quality), (Part.RECALL, recall)):
                if each in parts and not text:
                    print(f"{each.title()} is not measured: it needs --text FILE.")
                elif each in parts:
                    rows += measure(subject, text)
            print_targets((f"{Path(name).name}: {title}", *rest) for title, *rest in rows)
