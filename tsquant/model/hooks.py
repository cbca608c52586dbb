"""Keeps a pre-hook of `load_state_dict` on a module for as long as it is needed."""

from collections.abc import Callable

from torch import nn


def set_load_hook(module: nn.Module, hook: Callable[..., None], is_wanted: bool) -> None:
    """Registers `hook` once, or removes it. No handle is kept, as a copy would get a stale one."""
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", None) is hook]:
        del hooks[key]
    if is_wanted:
        module.register_load_state_dict_pre_hook(hook)
