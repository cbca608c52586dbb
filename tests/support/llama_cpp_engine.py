"""Runs and quantizes GGUF files with llama.cpp's library.

It is imported inside each function, since every test run imports this file.
"""

import ctypes

import torch
from checks import assert_near, float_twin

LENGTH = 48


def outputs_in_llama_cpp(path, ids, is_encoder=False, context=256):
    """Gives the logits after each token, or an encoder's embedding of each."""
    import llama_cpp

    threads = {"n_threads": 1, "n_threads_batch": 1}
    mode = {"embedding": True, "pooling_type": 0} if is_encoder else {"logits_all": True}
    engine = llama_cpp.Llama(str(path), n_ctx=context, verbose=False, **threads, **mode)
    if is_encoder:
        engine.tokenize = lambda *text, **options: ids.tolist()
        return torch.tensor(engine.embed("", truncate=False))
    engine.eval(ids.tolist())
    return torch.tensor(engine.scores[: len(ids)])


def llama_quantize(source, path, file_type, **settings):
    """Calls the function behind the program llama-quantize. F32 expands a quantized file."""
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    name = "ALL_F32" if file_type == "F32" else f"MOSTLY_{file_type}"
    settings |= {"ftype": getattr(llama_cpp, f"LLAMA_FTYPE_{name}"), "nthread": 1}
    for setting, value in (settings | {"allow_requantize": True}).items():
        setattr(options, setting, value)
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) == 0
    return path


def vocabulary_in_llama_cpp(path):
    import llama_cpp

    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def tokens_in(engine, texts):
    return [engine.tokenize(text.encode(), special=True) for text in texts]


def median_error(actual, expected):
    """The median leaves out the few tokens for which rounded activations pick another expert."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()


@torch.no_grad()
def assert_runs_alike(path, model, ids):
    """Checks that llama.cpp's outputs for a quantized file are those of `model`.

    llama.cpp rounds activations, which would hide a small mistake. So it also runs the file after
    expanding the weights itself, and must then agree closely.
    """
    is_encoder, ours = not model.can_generate(), float_twin(model).float()(ids[None])[0][0]
    expanded = llama_quantize(path, path.with_suffix(".f32"), "F32")
    assert_near(outputs_in_llama_cpp(expanded, ids, is_encoder), ours, 0.005)
    assert median_error(outputs_in_llama_cpp(path, ids, is_encoder), ours) < 0.06
