"""Importing this module lets diffusers take a `TsQuantConfig`, and open what it has saved."""

from tsquant.integrations.diffusers.quantizer import register

register()
