"""The quantizer that diffusers calls as it loads and saves a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import FrozenDict
from diffusers.models.model_loading_utils import load_state_dict
from diffusers.quantizers import DiffusersQuantizer, auto
from torch import Tensor, nn

from tsquant.checkpoint import Checkpoint, open_checkpoint
from tsquant.integrations.transformers.config import METHOD, NEEDS_CALIBRATION, TsQuantConfig
from tsquant.integrations.transformers.loading import require_dtype
from tsquant.integrations.transformers.quantizer import config_for, refuse_disk, warn_if_float
from tsquant.integrations.transformers.quantizing import examples_for
from tsquant.model.conversion import (
    dequantize_weights,
    has_quantized_weights,
    memory_footprint,
    update_modules,
)
from tsquant.model.display import InstanceMethod, remove_instance_method
from tsquant.model.filling import Filler, Quantizing, Restoring
from tsquant.model.storage import tensors_to_save

_ROOM_FOR_SCALES = 0.9  # accelerate counts a byte for each weight, and int8 takes a little more.


def _tensors_to_save(model: nn.Module) -> Any:
    return tensors_to_save(model, model.state_dict(keep_vars=True))


class TsQuantQuantizer(DiffusersQuantizer):
    """Hands each tensor that diffusers reads to a `Filler`, and stores the model's weights."""

    quantization_config: Any
    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False  # Each thread would hold a float weight.
    _store: InstanceMethod  # diffusers does not say which model it is saving.
    _filler: Filler | None = None  # This and the next are set only while a model loads.
    _checkpoint: Checkpoint | None = None
    _files: Sequence[str] = ()
    _device = torch.device("cpu")  # Calibration runs here.
    _dtype = torch.float32

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._device = refuse_disk(device_map, "diffusers") or self._device

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        self._dtype = torch_dtype or torch.float32
        require_dtype(self._dtype)
        return torch_dtype

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if self._filler is None and any(key.endswith("_qdata") for key in state_dict):
            raise ValueError("this file is already quantized; open its folder with from_pretrained")
        return state_dict

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Any) -> list[str]:
        self._files = checkpoint_files
        paths = [Path(name) for name in checkpoint_files if str(name).endswith(".safetensors")]
        self._checkpoint = open_checkpoint(paths) if paths else None
        if self._checkpoint is None:
            return loaded_keys
        self.pre_quantized, records = True, self._checkpoint.manifest.records()
        return [each for name, record in records for each in (name, *record.aliases)]

    def _float_state(self, model: Any) -> dict[str, Tensor]:
        """Maps all files into memory, which reads none of their tensors yet."""
        state = {name: each for file in self._files for name, each in load_state_dict(file).items()}
        model._fix_state_dict_keys_on_load(state)
        return state

    def _process_model_before_weight_loading(
        self,
        model: Any,
        keep_in_fp32_modules: Sequence[str] | None = None,
        state_dict: dict[str, Tensor] | None = None,  # Only `from_single_file` passes this.
        **kwargs: Any,
    ) -> None:
        # `from_single_file` builds the model in float32, whatever dtype it is to have.
        for name, tensor in model.state_dict(keep_vars=True).items():
            is_kept = {*name.split(".")} & {*(keep_in_fp32_modules or ())}
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.float32 if is_kept else self._dtype)
        if self._checkpoint is not None:
            self._filler = Restoring(model, self._checkpoint)
        elif state_dict is not None or not self.pre_quantized:
            options, data = self.quantization_config._options(), self.quantization_config._data()
            if options.calibrated and data is None:
                raise ValueError(NEEDS_CALIBRATION)
            self.pre_quantized, state = False, state_dict or self._float_state(model)
            examples = examples_for(model, data)
            self._filler = Quantizing(model, state, options, examples, self._device)

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, torch.dtype]:
        return dict.fromkeys(self._filler.quantized_names() if self._filler else (), torch.int8)

    def adjust_max_memory(self, max_memory: Any) -> Any:
        return {device: int(_ROOM_FOR_SCALES * size) for device, size in max_memory.items()}

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return self._filler is not None and self._filler.takes(param_name)

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, device: Any, *args: Any, **kwargs: Any
    ) -> Any:
        assert self._filler is not None
        self._filler.fill(name, value, torch.device(device))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        filler, self._filler, self._checkpoint = self._filler, None, None
        if filler is not None:
            filler.finish()
        warn_if_float(model)
        model.is_quantized = False  # diffusers would refuse every cast, as in `from_pipe`.
        update_modules(model)
        # The model need not keep the examples.
        self.attach(model, TsQuantConfig._of(self.quantization_config._options()))
        return model

    def attach(self, model: Any, config: TsQuantConfig) -> None:
        self.quantization_config, self._store = config, InstanceMethod(_tensors_to_save, model)
        model.register_to_config(quantization_config=config)
        footprint = InstanceMethod(memory_footprint, model)
        vars(model).update(hf_quantizer=self, get_memory_footprint=footprint)

    def dequantize(self, model: Any) -> Any:
        dequantize_weights(model)
        update_quantizers(model)
        return model

    def get_state_dict_and_metadata(self, state_dict: Any, safe_serialization: bool = False) -> Any:
        if not safe_serialization:
            raise ValueError("tsquant stores only safetensors; leave out safe_serialization=False")
        return self._store()


def _detach(model: Any) -> None:
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    remove_instance_method(model, "get_memory_footprint")
    ours = ("quantization_config", "_pre_quantization_dtype")
    model._internal_dict = FrozenDict({k: v for k, v in model.config.items() if k not in ours})


def update_quantizers(model: nn.Module, config: TsQuantConfig | None = None) -> None:
    """Tells each diffusers model within `model` whether it now has quantized weights."""
    for module in (each for each in model.modules() if isinstance(each, ModelMixin)):
        current = vars(module).get("hf_quantizer")
        kept = current.quantization_config if isinstance(current, TsQuantQuantizer) else None
        if has_quantized_weights(module):
            own = config_for(module, config, kept)
            TsQuantQuantizer(own).attach(module, own)  # type: ignore[arg-type]
        elif kept is not None:
            _detach(module)


def register() -> None:
    """Adds tsquant to the tables of diffusers, which has no function for that."""
    tables: Any = auto
    tables.AUTO_QUANTIZER_MAPPING[METHOD] = TsQuantQuantizer
    tables.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = TsQuantConfig
