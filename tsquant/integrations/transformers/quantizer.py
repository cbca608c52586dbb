"""The quantizer that Transformers calls as it loads and saves a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers import HfQuantizer, register_quantizer

from tsquant.checkpoint import open_checkpoint
from tsquant.errors import warn
from tsquant.formats import Format
from tsquant.integrations.transformers.adopting import Adopt, weights_to_adopt
from tsquant.integrations.transformers.config import METHOD, NEEDS_CALIBRATION, TsQuantConfig
from tsquant.integrations.transformers.loading import Deserialize, LoadingOp, require_dtype
from tsquant.integrations.transformers.masters import (
    ignore_masters,
    masters_to_save,
    update_checkpointing,
)
from tsquant.integrations.transformers.parallel import update_saving
from tsquant.integrations.transformers.quantizing import Calibrate, Quantize, QuantizeAfterLoading
from tsquant.integrations.transformers.resuming import accept_own_weights
from tsquant.model.conversion import (
    dequantize_weights,
    has_quantized_weights,
    memory_footprint,
    update_modules,
)
from tsquant.model.display import InstanceMethod, remove_instance_method
from tsquant.model.hooks import set_load_hook
from tsquant.model.storage import tensors_to_save
from tsquant.model.tensor_scales import may_share_tensor_scales
from tsquant.tensor import QuantizedTensor, TrainableWeight
from tsquant.tensor.distributed.dtensor import local_tensor


@register_quantizer(METHOD)
class TsQuantQuantizer(HfQuantizer):
    """Picks the op that loads each weight, and turns weights into plain tensors for saving."""

    quantization_config: TsQuantConfig
    _op: LoadingOp | None = None  # It is set only while a model loads.
    _device = torch.device("cpu")  # Calibration runs here.

    def __init__(self, quantization_config: TsQuantConfig, **kwargs: Any) -> None:
        is_calibrated = quantization_config._options().calibrated
        self.requires_calibration = is_calibrated and quantization_config._data() is None
        if self.requires_calibration and not kwargs.get("pre_quantized", True):
            raise ValueError(NEEDS_CALIBRATION)
        super().__init__(quantization_config, **kwargs)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        # Without this, `Trainer` takes only PEFT's models, though any float parameter can train.
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        # Transformers calls this again once it has resolved "auto".
        self._device = refuse_disk(device_map, "Transformers") or self._device

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        require_dtype(dtype)
        return dtype

    def preprocess_model(self, model: PreTrainedModel, dtype: Any = None, **kwargs: Any) -> None:
        # The base class does not pass `dtype` on to its hook, so pass it as `compute_dtype` too.
        super().preprocess_model(model, dtype, compute_dtype=dtype, **kwargs)

    def _process_model_before_weight_loading(
        self,
        model: PreTrainedModel,
        checkpoint_files: Sequence[str] | None = None,
        compute_dtype: torch.dtype = torch.float32,
        **kwargs: Any,
    ) -> None:
        files = [
            Path(name) for name in checkpoint_files or () if str(name).endswith(".safetensors")
        ]
        checkpoint = open_checkpoint(files) if files else None
        if (weights := weights_to_adopt.get()) is not None:
            self._op = Adopt(model, weights, compute_dtype)
        elif checkpoint is not None:
            self.pre_quantized = True
            self._op = Deserialize(model, checkpoint.manifest, compute_dtype)
            ignore_masters(model, checkpoint.manifest)
        elif self.pre_quantized:
            self.pre_quantized = False
            self._op = LoadingOp(model)
        else:
            options, data = self.quantization_config._options(), self.quantization_config._data()
            needs_two_passes = options.bits is not None or may_share_tensor_scales(options)
            if data is not None and files:
                self._op = Calibrate(model, options, files, compute_dtype, data, self._device)
            elif data is None and (checkpoint_files or not needs_two_passes):
                self._op = Quantize(model, options, checkpoint_files or (), compute_dtype)
            else:
                self._op = QuantizeAfterLoading(model, options, data)

    def param_needs_quantization(
        self, model: PreTrainedModel, param_name: str, **kwargs: Any
    ) -> bool:
        return self._op is not None and self._op.quantizes(param_name)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        planned = self._op.nbytes(param_name) if self._op else None
        return (planned or param.nbytes) / max(param.numel(), 1)

    def get_quantize_ops(self) -> LoadingOp | None:
        return self._op

    def get_weight_conversions(self) -> list[Any]:
        return self._op.converters() if isinstance(self._op, Deserialize | Adopt) else []

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> list[Any]:
        if isinstance(self._op, Quantize):
            # No earlier hook knows how the checkpoint's keys map to the model's.
            self._op.finish_plans(self, weight_conversions)
        if isinstance(self._op, Deserialize):
            return self._op.take_key_mapping(weight_conversions) + self._op.converters()
        return self._op.converters() if isinstance(self._op, Adopt) else weight_conversions

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> Any:
        op, self._op = self._op, None
        if self.quantization_config._data() is not None:  # The model need not keep the examples.
            self.quantization_config = TsQuantConfig._of(self.quantization_config._options())
        if op is not None:
            op.finish(model)
        if not isinstance(op, Adopt):
            warn_if_float(model)
        update_modules(model)
        update_quantizers(model, self.quantization_config)
        return model

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> Any:
        dequantize_weights(model)
        update_quantizers(model)
        return model if dtype in (None, model.dtype) else model.to(dtype)

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> Any:
        # The base class defaults to config.dtype, which a later `to` has not updated.
        return self._dequantize(model, dtype)

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # Only the adapter is saved.
        # A submodule of a larger model gets its config only when it is saved alone.
        model.config.quantization_config = self.quantization_config
        state = _state_to_save(model)
        masters = masters_to_save(state)
        tensors, metadata = tensors_to_save(model, state, masters)
        # Sorting puts each master beside its codes, if the file is cut into shards.
        return dict(sorted(tensors.items())) if masters else tensors, metadata


def refuse_disk(device_map: Any, library: str) -> torch.device | None:
    """Raises if a device map offloads to disk. Returns its first device, if it is resolved."""
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    if "disk" in places:
        raise ValueError(
            f"tsquant cannot offload to disk, because {library} writes only plain tensors "
            "there. Raise max_memory, choose a smaller format, or map those modules to 'cpu'."
        )
    return torch.device(next(iter(places), "cpu")) if isinstance(device_map, dict) else None


def warn_if_float(model: nn.Module) -> None:
    if not has_quantized_weights(model):
        warn(
            "the config names tsquant, but no weight that was loaded is quantized. "
            "Call tsquant.quantize_(model), or remove quantization_config from config.json."
        )


def _state_to_save(model: PreTrainedModel) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    if hasattr(model, "hf_device_map"):
        offloaded = {id(tensor): name for name, tensor in state.items() if tensor.is_meta}
        fetched = {key: load_offloaded_parameter(model, name) for key, name in offloaded.items()}
        state = {name: fetched.get(id(tensor), tensor) for name, tensor in state.items()}
    # Put the embedding's name first, so a model with another head can load the tied weight.
    targets = getattr(model, "all_tied_weights_keys", {})
    return dict(sorted(state.items(), key=lambda item: item[0] in targets))


def _formats(model: nn.Module) -> list[Format]:
    weights = map(local_tensor, model.parameters())
    return [
        weight.format for weight in weights if isinstance(weight, QuantizedTensor | TrainableWeight)
    ]


# Released pickles name this function under its old name.
_memory_footprint = memory_footprint


def config_for(
    model: nn.Module, new: TsQuantConfig | None, kept: TsQuantConfig | None
) -> TsQuantConfig:
    """Returns the config to save with a model, from the latest options and the earlier ones."""
    if new and kept and kept._options().calibrated:
        return TsQuantConfig._of(replace(new._options(), calibrated=True))
    return new or kept or TsQuantConfig._nearest(_formats(model))


def _attach(model: PreTrainedModel, quantizer: TsQuantQuantizer) -> None:
    vars(model).update(
        hf_quantizer=quantizer,
        is_quantized=True,
        quantization_method=METHOD,
        # Keys are saved as the model names them. None would mean the original checkpoint's names.
        _weight_conversions=[],
        get_memory_footprint=InstanceMethod(memory_footprint, model),
    )
    update_saving(model, is_quantized=True)
    set_load_hook(model, accept_own_weights, is_wanted=True)


def update_quantizers(model: nn.Module, config: TsQuantConfig | None = None) -> None:
    """Tells each Transformers model within `model` whether it now has quantized weights.

    Without this, `save_pretrained` fails or writes a folder that loads as a random model.
    """
    inner: set[nn.Module] = set()
    for module in model.modules():
        if not isinstance(module, PreTrainedModel):
            continue
        current = getattr(module, "hf_quantizer", None)
        update_checkpointing(module)
        if has_quantized_weights(module):
            kept = current.quantization_config if isinstance(current, TsQuantQuantizer) else None
            quantizer = TsQuantQuantizer(config_for(module, config, kept))
            _attach(module, quantizer)
            if module not in inner:
                module.config.quantization_config = quantizer.quantization_config
                inner.update(module.modules())
        elif isinstance(current, TsQuantQuantizer):
            current.remove_quantization_config(module)
            vars(module).pop("_weight_conversions", None)
            vars(module.config).pop("_is_quantized", None)
            remove_instance_method(module, "get_memory_footprint")
            update_saving(module, is_quantized=False)
            set_load_hook(module, accept_own_weights, is_wanted=False)
