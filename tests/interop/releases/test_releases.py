"""Imports whole checkpoints that old and new releases of each library quantize and save.

Each release is installed in pytest's cache, with the Transformers of its time, and runs
write_checkpoints.py in a process of its own.
"""

import os
from pathlib import Path

import pytest
import torch
from checks import quantized_names, run_python
from converting import assert_exact_and_fused

import tsquant

pytestmark = [
    pytest.mark.releases,
    pytest.mark.filterwarnings("ignore:tsquant. the source rounds"),
]
TRANSFORMERS = {
    "4.46.3": "tokenizers==0.20.3 huggingface_hub==0.26.5 accelerate==1.1.1 peft==0.13.2",
    "4.51.3": "tokenizers==0.21.1 huggingface_hub==0.30.2 accelerate==1.6.0 peft==0.15.2",
    "4.57.6": "tokenizers==0.22.1 huggingface_hub==0.36.0 accelerate==1.11.0 peft==0.17.1",
}
# The releases import these packages, which the test environment may lack.
SHARED = (
    "datasets==3.5.0 aiohttp aiohappyeyeballs aiosignal attrs frozenlist multidict propcache yarl "
    "requests charset_normalizer urllib3 frozendict loguru gekko zstandard threadpoolctl "
    "device-smi pypcre tokenicer logbar defuser random_word"
)
RELEASES = {
    "auto-gptq==0.7.1": "4.46.3",
    "autoawq==0.2.9": "4.51.3",
    "bitsandbytes==0.46.1": "4.57.6",
    "bitsandbytes==0.48.2": "4.57.6",
    "compressed-tensors==0.4.0": "4.46.3",
    "compressed-tensors==0.5.0": "4.46.3",
    "compressed-tensors==0.7.1": "4.46.3",
    "compressed-tensors==0.9.4": "4.51.3",
    "compressed-tensors==0.10.2": "4.51.3",
    "compressed-tensors==0.12.2": "4.57.6",
    "compressed-tensors==0.14.0.1": "4.57.6",
    "gptqmodel==2.2.0": "4.51.3",
    "gptqmodel==4.2.5": "4.57.6",
    "gptqmodel==5.6.12": "4.57.6",
    "gptqmodel==7.7.0": None,
    "torchao==0.14.1": "4.57.6",
    "torchao==0.15.0": None,
    "torchao==0.17.0": None,
}
# GPTQModel's installer would otherwise download a wheel from its own site, or compile for CUDA.
BUILD = {"GPTQMODEL_FORCE_BUILD": "1", "BUILD_CUDA_EXT": "0"}


def install(cache, requirements, *options):
    """Returns the folder of the packages, which the first of them names."""
    folder = cache.mkdir("releases") / requirements.split()[0]
    if not folder.exists():
        command = ("-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder)
        run_python(*command, *options, *requirements.split(), env=os.environ | BUILD)
    return str(folder)


@pytest.mark.parametrize("release", RELEASES)
def test_release(release, cache, tmp_path):
    # Their installers import torch.
    paths = [install(cache, release, "--no-build-isolation"), install(cache, SHARED)]
    if version := RELEASES[release]:
        paths.append(install(cache, f"transformers=={version} {TRANSFORMERS[version]}"))
    settings = {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(paths)}
    script = Path(__file__).with_name("write_checkpoints.py")
    run_python(script, release.partition("==")[0], tmp_path, env=environment)
    files = sorted(tmp_path.glob("*.pt"))
    assert files
    for file in files:
        expected, model = torch.load(file), tsquant.from_pretrained(file.with_suffix(""))
        assert len(expected) == 7
        assert quantized_names(model) == expected.keys()
        for name, values in expected.items():
            assert_exact_and_fused(model.get_parameter(name), values.to(model.dtype))
