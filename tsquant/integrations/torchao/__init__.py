"""Lets `quantize_` take torchao's configs and tensors, without ever importing torchao."""

from tsquant.integrations.torchao.models import adopting
from tsquant.integrations.torchao.qat import convert, qat_step
from tsquant.integrations.torchao.selection import translate
from tsquant.interop.torchao.settings import is_from_torchao

__all__ = ["adopting", "convert", "is_from_torchao", "qat_step", "translate"]
