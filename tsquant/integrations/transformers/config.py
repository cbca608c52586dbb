"""The quantization options, in the form that `from_pretrained` takes and config.json stores."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, Self

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from tsquant.errors import CheckpointError, naming
from tsquant.formats import FORMATS, Activations, Format, GroupSize, ZeroPoint
from tsquant.model.options import Choice, Options, Overrides, Patterns

METHOD = "tsquant"
NEEDS_CALIBRATION = (
    "this config is that of a calibrated model, and has none of its data; make a TsQuantConfig "
    "with calibration="
)


class _Method(str):
    """A config's `quant_method`, with the `value` that diffusers expects of an enum."""

    @property
    def value(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@register_quantization_config(METHOD)
class TsQuantConfig(QuantizationConfigMixin):
    """Quantization options for Transformers' `from_pretrained(quantization_config=...)`.

    Each weight is then quantized as it is read, so the whole float model is never in memory.
    `tsquant.quantize_(model, config)` takes a config too, and `save_pretrained` stores it.

    Args:
        format, bits, group_size, zero_point, embeddings, convolutions, activations: The options of
            the same names in `tsquant.quantize_`, which describes them.
        skip, overrides, target: See `tsquant.quantize_` too.
        calibration: "self" or examples, as in `tsquant.quantize_`. `from_pretrained` then holds one
            float block at a time. A saved config only records that there was calibration.

    Raises:
        ValueError: An option is not valid, or two options conflict.

    Example:
        >>> import tempfile, transformers, tsquant
        >>> tiny = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2)
        >>> config = tsquant.TsQuantConfig("int4", group_size=64)
        >>> with tempfile.TemporaryDirectory() as path:
        ...     transformers.GPT2Model(tiny).save_pretrained(path)
        ...     model = transformers.AutoModel.from_pretrained(path, quantization_config=config)
        >>> print(model.h[0].mlp.c_fc.weight.format)
        int4 g64
    """

    # Transformers saves `vars(config)`, which does not include a slot.
    __slots__ = ("_calibration",)
    convolutions: Choice | None = None  # An instance has its own only if the option is set.

    def __init__(
        self,
        format: str | None = None,
        *,
        bits: float | None = None,
        group_size: GroupSize | None = None,
        zero_point: ZeroPoint = None,
        embeddings: Choice | None = "auto",
        convolutions: Choice | None = None,
        activations: Activations = "auto",
        skip: Patterns = None,
        overrides: Overrides = None,
        target: str | None = None,
        calibration: object = None,
    ) -> None:
        if isinstance(calibration, Iterator):  # Transformers copies its configs.
            from tsquant.model.calibration.examples import read_examples

            calibration = read_examples(calibration)
        self._calibration = calibration
        options = Options.parse(
            format=format,
            bits=bits,
            group_size=group_size,
            zero_point=zero_point,
            embeddings=embeddings,
            convolutions=convolutions,
            activations=activations,
            skip=skip,
            overrides=overrides,
            target=target,
            calibrated=calibration is not None,
        )
        vars(self).update(_fields(options), quant_method=METHOD)

    @property
    def quant_method(self) -> Any:
        return _Method(vars(self)["quant_method"])

    @quant_method.setter
    def quant_method(self, value: str) -> None:
        vars(self)["quant_method"] = str(value)

    def _options(self) -> Options:
        """Parses the attributes again, because Transformers and its users assign to them."""
        return _parse(vars(self))

    def _data(self) -> Any:
        """Returns the calibration data, or None. A config from an older pickle has no such slot."""
        return getattr(self, "_calibration", None)

    @classmethod
    def _of(cls, options: Options) -> "TsQuantConfig":
        config = cls()
        vars(config).update(_fields(options))
        return config

    @classmethod
    def _nearest(cls, formats: Iterable[Format], embeddings: Choice | None = "auto") -> Self:
        """Returns a config of the commonest format, for weights that came without a config."""
        ((format, _),) = Counter(formats).most_common(1)
        if format.name not in FORMATS:
            return cls(embeddings=embeddings)
        return cls(
            format.name,
            group_size=format.group_size,
            zero_point=format.zero_point if FORMATS[format.name].element == "int" else None,
            activations=format.activations,
            embeddings=embeddings,
        )

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        with naming("quantization_config (is it from a newer tsquant?)", CheckpointError):
            options = _parse(config_dict)
        config = cls._of(options)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def get(self, key: str, default: Any = None) -> Any:
        # Transformers treats this as a dict when `from_pretrained` is given a model's config.
        return vars(self).get(key, default)

    def __eq__(self, other: object) -> bool:
        # The base class compares quant_method alone.
        return isinstance(other, TsQuantConfig) and self._options() == other._options()


def _fields(options: Options) -> dict[str, Any]:
    """Returns the options as fields of `config.json`.

    `convolutions` is left out unless it is set, since older releases refuse an unknown field.
    """
    fields = asdict(options)
    if options.convolutions is None:
        del fields["convolutions"]
    return fields


def _parse(fields: dict[str, Any]) -> Options:
    if fields.get("calibration") is not None:
        raise ValueError("pass calibration to TsQuantConfig itself, when you make it")
    return Options.parse(**{key: value for key, value in fields.items() if key != "quant_method"})
