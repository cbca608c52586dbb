"""`generate` after `optimize_`, beside llama.cpp, torchao and bitsandbytes."""

import copy
import ctypes
import gc
import random
import tempfile
import time
from enum import StrEnum
from functools import partial
from pathlib import Path

import peers
import torch
import transformers
from bandwidth import read_rates
from harness import (
    LARGE_MODEL,
    MEDIUM_MODEL,
    ROUNDS,
    SMALL_MODEL,
    anonymous_bytes,
    at_least,
    at_most,
    folder_or_temporary,
    in_own_process,
    in_turns,
    kept,
    print_table,
    print_targets,
    seconds_of,
)
from models import load, load_with_torchao

import tsquant
from tsquant.cli.workloads import DECODE_TOKENS, PREFILL_TOKENS, decode_seconds, forward_call

BATCH, CALLS = 8, 1000
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.1}
RECIPES = {"int4": {"format": "int4", "embeddings": "int4"}, "bits-4.55": {"bits": 4.55}}
CASES = ("Prefill", "Decode", "Sampled", f"{BATCH} sequences")
PREFILL, DECODE, SAMPLED, MANY = CASES
OPTIMIZED, BUDGET = "tsquant int4, `optimize_`", "tsquant `bits=4.55`, `optimize_`"
EAGER, LLAMA = "tsquant int4", "llama.cpp Q4_0"
# Decoding should reach this multiple of llama.cpp, or this share of the bandwidth if that is less.
DECODE_TARGETS, BANDWIDTH_SHARE = {SMALL_MODEL: 1.5, MEDIUM_MODEL: 1.25, LARGE_MODEL: 1.1}, 0.85


class Part(StrEnum):
    DECODE = "decode"
    BUDGET = "budget"
    SAMPLED = "sampled"
    PREFILL = "prefill"
    BATCH = "batch"
    START = "start"
    KL = "kl"
    MEMORY = "memory"
    COMPILE = "compile"


# The rates that each part needs. Those of all the chosen parts are timed together, in turns.
RATES = {
    Part.DECODE: [(OPTIMIZED, DECODE), (LLAMA, DECODE)],
    Part.BUDGET: [(OPTIMIZED, DECODE), (BUDGET, DECODE)],
    Part.SAMPLED: [(OPTIMIZED, DECODE), (OPTIMIZED, SAMPLED)],
    Part.PREFILL: [(OPTIMIZED, PREFILL), (LLAMA, PREFILL)],
    Part.BATCH: [(OPTIMIZED, DECODE), (OPTIMIZED, PREFILL), (OPTIMIZED, MANY)],
}
EVERY_MODELS_PARTS = [Part.DECODE, Part.BUDGET]
MORE_PARTS = {
    SMALL_MODEL: [Part.SAMPLED, Part.PREFILL, Part.START, Part.KL, Part.MEMORY],
    LARGE_MODEL: [Part.PREFILL, Part.BATCH],
}


def save_quantized(name, options, folder):
    tsquant.quantize_(model := peers.load_float(name), **options)
    model.save_pretrained(folder)


class Subject:
    """A model, with its quantized forms. Each is made when first needed, and kept in a folder."""

    def __init__(self, name, folder, llama_cpp, dtype):
        self.name, self.llama_cpp, self.dtype = name, llama_cpp, dtype
        self.folder = folder / Path(name).name

    def saved(self, recipe="int4"):
        make = partial(in_own_process, save_quantized, self.name, RECIPES[recipe])
        return kept(self.folder / recipe, make)

    def eager(self, recipe="int4", dtype=None):
        source = self.saved(recipe)
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype or self.dtype)

    def optimized(self, recipe="int4", kv_cache=None):
        tsquant.optimize_(model := self.eager(recipe), kv_cache=kv_cache)
        return model

    def gguf(self):
        make = partial(peers.gguf_file, self.name, self.llama_cpp, "--pure Q4_0")
        return kept(self.folder / "q4_0.gguf", make)

    def llama_cpp_rates(self):
        bench = partial(peers.LlamaBench, self.llama_cpp, self.gguf())
        return {PREFILL: bench(prompt=PREFILL_TOKENS), DECODE: bench(steps=DECODE_TOKENS)}


def rates_of(model):
    prefill = forward_call(model)
    return {
        PREFILL: lambda: PREFILL_TOKENS / seconds_of(prefill),
        DECODE: lambda: 1 / decode_seconds(model),
        SAMPLED: lambda: 1 / decode_seconds(model, do_sample=True, **SAMPLING),
        MANY: lambda: BATCH / decode_seconds(model, batch=BATCH),
    }


def bytes_per_step(model):
    """A step reads all the weights, except for an embedding that is not also the head."""
    table = model.get_input_embeddings().weight
    unread = 0 if table is model.get_output_embeddings().weight else table.nbytes
    return tsquant.summary(model).nbytes - unread


def time_together(subject, wanted, rounds):
    """Returns the rate of each contender and case in `wanted`, and the bytes that a step reads."""
    torch.manual_seed(0)
    optimized = subject.optimized()
    makers = {
        OPTIMIZED: lambda: rates_of(optimized),
        BUDGET: lambda: rates_of(subject.optimized("bits-4.55")),
        EAGER: lambda: rates_of(subject.eager()),
        LLAMA: subject.llama_cpp_rates,
    }
    contenders = {who: make() for who, make in makers.items() if who in dict(wanted)}
    rates = {
        (who, case): each[case]
        for case in CASES
        for who, each in contenders.items()
        if (who, case) in wanted
    }
    for (who, _), rate in rates.items():
        if who in (OPTIMIZED, BUDGET):
            rate()  # The first call of each kind records.
    return in_turns(rates, rounds), bytes_per_step(optimized)


def load_with_bitsandbytes(name):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    return load(name, quantization_config=config, device_map="cpu")


OTHERS = {
    "bfloat16": load,
    "torchao int4": load_with_torchao,
    "bitsandbytes nf4": load_with_bitsandbytes,
}


def alone(loader, name):
    """Times each case once, after a short call, because some of these take minutes."""
    forward_call(model := loader(name), 2)()
    return {case: rate() for case, rate in rates_of(model).items() if case in (PREFILL, DECODE)}


def print_rates(name, rates):
    cases = [case for case in CASES if any(case == each for _, each in rates)]
    rows = [
        [who, *(f"{rates[who, case]:.1f}" if (who, case) in rates else "" for case in cases)]
        for who in dict.fromkeys(who for who, _ in rates)
    ]
    print_table([f"{Path(name).name}, tokens per second", *cases], rows)


def decode_target(name, rates, nbytes, readers):
    """The bandwidth is the best that any reader reached, before the timing or after it."""
    bandwidth, reader = max((rate, reader) for each in readers for reader, rate in each.items())
    ours, limit = rates[OPTIMIZED, DECODE], bandwidth / nbytes
    print(
        f"A step reads {nbytes / 1e6:.0f} MB, at {ours / limit:.0%} of the read bandwidth "
        f"({bandwidth / 1e9:.1f} GB/s, by {reader}).\n"
    )
    if (peer := rates.get((LLAMA, DECODE))) and name in DECODE_TARGETS:
        target = min(DECODE_TARGETS[name], BANDWIDTH_SHARE * limit / peer)
        bound = " (bound by bandwidth)" if target < DECODE_TARGETS[name] else ""
        yield at_least(f"Decode, against llama.cpp{bound}", ours / peer, target)


def speeds(subject, parts, rounds, with_eager, with_others):
    wanted = {key for part in parts for key in RATES.get(part, ())}
    wanted = {(who, case) for who, case in wanted if who != LLAMA or subject.llama_cpp}
    if not wanted:
        return
    if with_eager:
        wanted |= {(EAGER, case) for _, case in wanted}
    readers = [read_rates()] if Part.DECODE in parts else []
    rates, nbytes = in_own_process(time_together, subject, wanted, rounds)
    readers += [read_rates() for _ in readers]
    for who, loader in OTHERS.items() if with_others else ():
        each = in_own_process(alone, loader, subject.name)
        rates |= {(who, case): rate for case, rate in each.items()}
    print_rates(subject.name, rates)

    ours = {case: rate for (who, case), rate in rates.items() if who == OPTIMIZED}
    if Part.DECODE in parts:
        yield from decode_target(subject.name, rates, nbytes, readers)
    if Part.BUDGET in parts:
        yield at_least("`bits=4.55`, against int4", rates[BUDGET, DECODE] / ours[DECODE], 0.9)
    if Part.SAMPLED in parts:
        yield at_least("Sampled, against greedy", ours[SAMPLED] / ours[DECODE], 0.85)
    if (LLAMA, PREFILL) in rates:
        yield at_least("Prefill, against llama.cpp", ours[PREFILL] / rates[LLAMA, PREFILL], 2)
    if Part.BATCH in parts:
        limit = min(BATCH * ours[DECODE], ours[PREFILL])
        measure = f"{MANY}, against the lesser of {BATCH} times one and the prefill"
        yield at_least(measure, ours[MANY] / limit, 0.7)


def generate(model, ids, count, **options):
    """Generates exactly `count` tokens, because the id that would end the text is no token's."""
    options |= {"eos_token_id": torch.iinfo(torch.int32).max, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)


class Stopwatch(list):
    """A streamer that records the seconds until the prompt and each token arrive."""

    def __init__(self):
        self._start = time.perf_counter()

    def put(self, tokens):
        self.append(time.perf_counter() - self._start)

    def end(self):
        pass


def seconds_to_two_tokens(subject):
    model, stopwatch = subject.eager(), Stopwatch()
    tsquant.optimize_(model)
    generate(model, torch.arange(1, 31)[None], 2, do_sample=False, streamer=stopwatch)
    return stopwatch[1:]


def start(subject):
    """Times a new process, which finds no compiler and no cache."""
    subject.saved()
    with tempfile.TemporaryDirectory() as empty:
        folders = dict.fromkeys(("PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME"), empty)
        compilers = dict.fromkeys(("CC", "CXX"), f"{empty}/absent")
        first, second = in_own_process(seconds_to_two_tokens, subject, **folders, **compilers)
    yield at_most("From `optimize_` to the first token", first, 3, "{:.2f} s")
    yield "From `optimize_` to the second token", f"{second:.2f} s", ""


@torch.no_grad()
def log_probabilities(model, ids):
    """Feeds half of the text as a prompt, and the rest token by token."""
    cache, half = transformers.DynamicCache(), ids.shape[1] // 2
    pieces = [ids[:, :half], *ids[:, half:].split(1, 1)]
    logits = [model(piece, past_key_values=cache).logits[0] for piece in pieces]
    return torch.cat(logits).float().log_softmax(-1)


def kl_from_eager(subject):
    """Compares the two in float32, on 256 tokens that the model samples."""
    torch.manual_seed(0)
    eager = subject.eager(dtype=torch.float32)
    tsquant.optimize_(optimized := copy.deepcopy(eager))
    prompt = transformers.AutoTokenizer.from_pretrained(subject.name)("The", return_tensors="pt")
    ids = generate(optimized, prompt.input_ids, 255, do_sample=True)
    # A call that records may be answered eagerly, so the calls that count must come later.
    log_probabilities(optimized, ids)
    expected, actual = (log_probabilities(model, ids) for model in (eager, optimized))
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def kl(subject):
    yield at_most("KL from eager, float32", in_own_process(kl_from_eager, subject), 0.002, "{:.4f}")


def megabytes_over_calls(subject):
    """Returns the memory in use after a warm-up, and after each quarter of the calls."""
    model, generator = subject.optimized(), random.Random(0)

    def after(lengths):
        for length in lengths:
            ids = torch.randint(1, model.config.vocab_size, (1, length))
            generate(model, ids, generator.randint(2, 4), do_sample=False)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Memory that the allocator holds for reuse is not in use.
        return anonymous_bytes() / 1e6

    def varied(count):
        return [round(PREFILL_TOKENS ** generator.random()) for _ in range(count)]

    warm_up = [PREFILL_TOKENS, PREFILL_TOKENS, 1, *varied(20)]
    return [after(warm_up), *(after(varied(CALLS // 4)) for _ in range(4))]


def memory(subject):
    sizes = in_own_process(megabytes_over_calls, subject)
    yield f"Memory every {CALLS // 4} calls", ", ".join(f"{s:.0f}" for s in sizes) + " MB", ""
    yield at_most(f"Memory growth over {CALLS:,} calls", sizes[-1] - sizes[0], 10, "{:.1f} MB")


def compiled_against_eager(subject, attention):
    """Decodes under a plain `torch.compile`, with a static cache on both sides."""
    eager = subject.eager()
    eager.set_attn_implementation(attention)
    config = transformers.CompileConfig(mode=None)
    config._compile_all_devices = True
    step = partial(decode_seconds, eager, cache_implementation="static")
    step(compile_config=config)
    seconds = in_turns({"eager": step, "compiled": partial(step, compile_config=config)})
    return seconds["eager"] / seconds["compiled"]


def torch_compile(subject):
    for kind in ("sdpa", "tsquant"):
        speedup = in_own_process(compiled_against_eager, subject, kind)
        yield at_least(f"`torch.compile` with {kind} attention, against eager", speedup, 1)


CHECKS = {Part.START: start, Part.KL: kl, Part.MEMORY: memory, Part.COMPILE: torch_compile}


def run(
    llama_cpp: Path | None = None,
    keep: Path | None = None,
    model: str | None = None,
    part: list[Part] | None = None,
    rounds: int = ROUNDS,
    dtype: str = "bfloat16",
    eager: bool = False,
    others: bool = False,
):
    """Language models after `optimize_`. --llama-cpp is a source tree, built in `build`.

    A later run takes the quantized and converted models from the folder --keep. --model is a name,
    or one of 135M, 360M and 1.7B. --part can be repeated, and by default each model runs the parts
    that it has targets for, which leaves out `compile`. --eager adds the model without
    `optimize_`, and --others adds bfloat16, torchao and bitsandbytes.
    """
    names = [name for name in DECODE_TARGETS if not model or f"-{model}-" in name] or [model]
    with folder_or_temporary(keep) as folder:
        for name in names:
            subject = Subject(name, folder, llama_cpp, dtype)
            parts = part or [*EVERY_MODELS_PARTS, *MORE_PARTS.get(name, ())]
            rows = list(speeds(subject, parts, rounds, eager, others))
            rows += [row for each in parts if each in CHECKS for row in CHECKS[each](subject)]
            if rows:
                print_targets((f"{Path(name).name}: {title}", *rest) for title, *rest in rows)
