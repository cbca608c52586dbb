"""`generate`, with `optimize_` and without, beside llama.cpp, torchao and bitsandbytes."""

import copy
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import peers
import torch
import transformers
from harness import (
    LARGE_MODEL,
    SMALL_MODEL,
    at_least,
    at_most,
    in_own_process,
    print_table,
    print_targets,
)
from models import load, load_with_torchao, load_with_tsquant

import tsquant
from tsquant.cli.workloads import (
    DECODE_TOKENS,
    PREFILL_TOKENS,
    decode_seconds,
    forward_call,
)

ROUNDS, LONG_CONTEXT, BATCH = 3, 1024, 8
PREFILL, DECODE, LONG, MANY = CASES = ("Prefill", "Decode", "Decode from 1024", "8 sequences")
LLAMA, EAGER, OPTIMIZED = "llama.cpp Q4_0", "tsquant int4", "tsquant int4, `optimize_`"
# Each target is a multiple of llama.cpp's rate. Two are known to be missed:
# - The small model's decode. Its kernels take nearly as long as llama.cpp's whole step, and Python
#   and torch's dispatcher take more again, because the weights push their code out of the caches.
#   On a Zen 3, a step of 11.6 ms has 5.9 in the blocks' graphs, 2.5 in the checks and calls around
#   them, 0.8 in the head, and 2.5 in the rest of the model and `generate`. llama.cpp takes 5.5, so
#   removing all Python from around the blocks would only take that run from 0.47x to 0.6x.
# - The large model's eager decode on a Zen 4. An eager step has 20 ms more of Python and small ops,
#   which counts for more there, because its memory is twice as fast as the Zen 3's.
TARGETS = {
    LARGE_MODEL: {
        (OPTIMIZED, DECODE): 1,
        (OPTIMIZED, LONG): 1,
        (EAGER, DECODE): 0.8,
        (OPTIMIZED, PREFILL): 2,
    },
    SMALL_MODEL: {(OPTIMIZED, DECODE): 0.8, (OPTIMIZED, PREFILL): 1.5},
}


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def rates_of(model):
    prefill = forward_call(model)
    return {
        PREFILL: lambda: PREFILL_TOKENS / seconds_of(prefill),
        DECODE: lambda: 1 / decode_seconds(model),
        LONG: lambda: 1 / decode_seconds(model, LONG_CONTEXT),
        MANY: lambda: BATCH / decode_seconds(model, batch=BATCH),
    }


def in_turns(rates):
    samples = [{key: rate() for key, rate in rates.items()} for _ in range(ROUNDS)]
    return {key: median(each[key] for each in samples) for key in rates}


def beside_llama_cpp(name, source):
    eager = load_with_tsquant(name)
    tsquant.optimize_(optimized := copy.deepcopy(eager))
    contenders = {EAGER: rates_of(eager), OPTIMIZED: rates_of(optimized)}
    for case in (PREFILL, DECODE, MANY):
        contenders[OPTIMIZED][case]()
    with tempfile.TemporaryDirectory() as folder:
        if source:
            bench = partial(
                peers.llama_bench, source, peers.q4_0_throughout(name, source, Path(folder))
            )
            contenders[LLAMA] = {
                PREFILL: partial(bench, prompt=PREFILL_TOKENS),
                DECODE: partial(bench, steps=DECODE_TOKENS),
                LONG: partial(bench, steps=DECODE_TOKENS, context=LONG_CONTEXT),
            }
        return in_turns(
            {
                (who, case): each[case]
                for case in CASES
                for who, each in contenders.items()
                if case in each
            }
        )


def load_with_bitsandbytes(name):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    return load(name, quantization_config=config, device_map="cpu")


def alone(loader, name):
    """Once each, after a short call: some of these take minutes."""
    forward_call(model := loader(name), 2)()
    return {case: rate() for case, rate in rates_of(model).items() if case in (PREFILL, DECODE)}


def first_token_seconds(name):
    """To the second token, in fact, so that both graphs are compiled."""
    model, ids = load_with_tsquant(name), torch.arange(30)[None]
    return seconds_of(
        lambda: tsquant.optimize_(model) or model.generate(ids, min_new_tokens=2, max_new_tokens=2)
    )


@torch.no_grad()
def log_probabilities(model, ids):
    """Half of the text as a prompt, and the rest token by token."""
    cache, half = transformers.DynamicCache(), ids.shape[1] // 2
    pieces = [ids[:, :half], *ids[:, half:].split(1, 1)]
    logits = [model(piece, past_key_values=cache).logits[0] for piece in pieces]
    return torch.cat(logits).float().log_softmax(-1)


def divergence(expected, actual):
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def added_kl(name):
    """On a text that the eager model samples."""
    torch.manual_seed(0)
    model, eager, optimized = load_with_tsquant(name), {}, {}
    start = transformers.AutoTokenizer.from_pretrained(name)("The", return_tensors="pt")
    ids = model.generate(**start, do_sample=True, min_new_tokens=255, max_new_tokens=255)
    for dtype in ("float32", "bfloat16"):
        twin = copy.deepcopy(model).to(getattr(torch, dtype))
        eager[dtype] = log_probabilities(twin, ids)
        tsquant.optimize_(twin)
        log_probabilities(twin, ids[:, :8])  # The first call of each kind is answered eagerly.
        optimized[dtype] = log_probabilities(twin, ids)
    from_float32 = (divergence(eager["float32"], each["bfloat16"]) for each in (eager, optimized))
    print("KL of bfloat16 from float32: {:.4f} eagerly, {:.4f} optimized\n".format(*from_float32))
    # bfloat16 misses this target, because the two models round differently. The line above shows
    # that the optimized one is no further from float32.
    return [
        at_most(
            f"KL from eager, in {each}", divergence(eager[each], optimized[each]), 0.002, "{:.4f}"
        )
        for each in eager
    ]


def compiled_against_eager(name, attention):
    """Decoding under a plain `torch.compile`, with a static cache on both sides."""
    eager = load_with_tsquant(name)
    eager.set_attn_implementation(attention)
    config = transformers.CompileConfig(mode=None)
    config._compile_all_devices = True
    step = partial(decode_seconds, eager, cache_implementation="static")
    step(compile_config=config)
    seconds = in_turns({"eager": step, "compiled": partial(step, compile_config=config)})
    return seconds["eager"] / seconds["compiled"]


def compare(name, llama_cpp, with_others):
    rates = in_own_process(beside_llama_cpp, name, llama_cpp)
    others = {
        "bfloat16": load,
        "torchao int4": load_with_torchao,
        "bitsandbytes nf4": load_with_bitsandbytes,
    }
    for who, loader in others.items() if with_others else ():
        rates |= {(who, case): rate for case, rate in in_own_process(alone, loader, name).items()}
    print_table(
        [name, *CASES],
        [
            [who, *(f"{rates[who, case]:.1f}" if (who, case) in rates else "" for case in CASES)]
            for who in dict.fromkeys(who for who, _ in rates)
        ],
    )
    targets = [
        at_least(f"{case}, {who}", rates[who, case] / rates[LLAMA, case], target)
        for (who, case), target in (TARGETS.get(name, {}).items() if llama_cpp else ())
    ]
    if name == LARGE_MODEL:
        # This is missed, because eight sequences are bound by arithmetic, and one by memory. It
        # would need 70 to 80% of the rate of a long prefill, which decodes a weight for more rows.
        targets.append(at_least(MANY, rates[OPTIMIZED, MANY] / rates[OPTIMIZED, DECODE], 4))
    print_targets(targets)


def compilation(name):
    with tempfile.TemporaryDirectory() as cache:
        # Inductor keeps its precompiled headers under TMPDIR.
        folders = {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        cold, warm = (in_own_process(first_token_seconds, name, **folders) for _ in range(2))
    print_targets(
        [
            at_most("First token, cold", cold, 90, "{:.0f} s"),
            at_most("First token, with a warm cache", warm, 15, "{:.0f} s"),
            *in_own_process(added_kl, name),
            *(
                at_least(
                    f"`torch.compile`, {kind}",
                    in_own_process(compiled_against_eager, name, kind),
                    1,
                )
                for kind in ("sdpa", "tsquant")
            ),
        ]
    )


def run(
    llama_cpp: Path | None = None,
    model: str | None = None,
    others: bool = True,
    compiling: bool = True,
):
    """--llama-cpp is a source tree, built in `build`. The others are float, torchao and bnb."""
    for name in [model] if model else TARGETS:
        compare(name, llama_cpp, others)
    if compiling:
        compilation(model or SMALL_MODEL)
