"""Advice for someone who gives another tool's name for a format, such as llama.cpp's Q4_K_M."""

import re

# Each pattern matches lower-case names, and has the options that store the same kind of weight.
_EQUIVALENTS = {
    r"q([458])_0": {"format": r"int\1"},
    r"q([45])_1": {"format": r"int\1", "zero_point": "float"},
    r"iq4_nl": {"format": "lut4"},
    r"(?:int|w)?([2-8])(?:a16|[-_ ]?bits?)?": {"format": r"int\1"},
    r"w([2-8])a8": {"format": r"int\1", "activations": "int8"},
    r"fp4|mxfp4_moe": {"format": "mxfp4"},
    r"e4m3|float8.*|fp8_.*": {"format": "fp8"},
    r"(lut4|nf4|fp8|mxfp[48]|nvfp4)": {"format": r"\1"},
}
# The bits per weight of llama.cpp's mixed types, for a model of 8B parameters.
_MIXTURE_BITS = {
    r"iq1_.*|iq2_xx?s": 2.5,
    r"i?q2_.*|iq3_xxs": 3.1,
    r"q3_k_s|iq3_.*": 3.6,
    r"q3_k(_m)?": 4.0,
    r"q3_k_x?l": 4.3,
    r"iq4_xs": 4.5,
    r"q4_k_s": 4.7,
    r"q4_k.*": 4.9,
    r"q5_k_s": 5.6,
    r"q5_k.*": 5.7,
    r"q6_k.*": 6.6,
}


def suggestion_for(name: str) -> str | None:
    """Returns what to pass in place of `name`, in Python and as flags, if the name is known."""
    name = name.lower()
    for pattern, templates in _EQUIVALENTS.items():
        if match := re.fullmatch(pattern, name):
            options = {key: match.expand(value) for key, value in templates.items()}
            return f"the equivalent is {_spelled(**options)}"
    for pattern, bits in _MIXTURE_BITS.items():
        if re.fullmatch(pattern, name):
            return (
                f"for a model of about that size, pass {_spelled(bits=bits)} and no format, and "
                f"for a GGUF file also {_spelled(target='gguf')}"
            )
    if name in ("gptq", "awq"):
        return f"that is an algorithm, and {_spelled(bits=4.55, calibration='self')} applies it"
    if re.fullmatch(r"(b?f|fp|b?float)(16|32)|half", name):
        return "to leave weights float, use skip (--skip) or embeddings=None (--embeddings none)"
    return None


def _spelled(**options: object) -> str:
    keywords = ", ".join(f"{key}={value!r}" for key, value in options.items())
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())
    return f"{keywords} ({flags})"
