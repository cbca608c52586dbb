"""The settings of the native kernel that depend on the processor. native/tuning.h defines them."""

import ctypes

TUNING_VARIABLE = "TSQUANT_TUNING"
# The values that each setting may have, in the order of native/tuning.h.
RANGES = {
    "streamed_integer_rows": range(1, 65),
    "streamed_float_rows": range(1, 65),
    "int16_rows": range(2**31),
    "decoded_kib": range(8, 1025),
    "input_kib": range(1, 2**20 + 1),
    "prefetch_level": range(1, 3),
    "prefetch_kib": range(1, 1025),
}


class Tuning(ctypes.Structure):
    """The native library's own settings for one instruction set, so a change applies at once."""

    _fields_ = tuple((name, ctypes.c_int32) for name in RANGES)

    def to_dict(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in RANGES}

    def update(self, settings: dict[str, int]) -> None:
        """Changes some settings. No product may be running."""
        for name, value in settings.items():
            setattr(self, name, value)


def parse_tuning(text: str) -> dict[str, int]:
    """Reads settings such as "prefetch_level=1,prefetch_kib=32"."""
    settings = {}
    for entry in filter(str.strip, text.split(",")):
        name, _, value = map(str.strip, entry.partition("="))
        if name not in RANGES:
            raise ValueError(
                f"{TUNING_VARIABLE} has no setting {name!r}; use one of {', '.join(RANGES)}"
            )
        allowed = RANGES[name]
        if not value.isdecimal() or int(value) not in allowed:
            raise ValueError(
                f"{TUNING_VARIABLE} needs a whole number from {allowed[0]} to {allowed[-1]} "
                f"for {name}, not {value!r}"
            )
        settings[name] = int(value)
    return settings
