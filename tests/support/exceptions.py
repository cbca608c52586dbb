"""The architectures from which the sweep expects less than a pass, each with the reason.

A name that the installed Transformers lacks has no effect.
"""

# The version under which the lists were made.
TRANSFORMERS_VERSION = "5.27.1"


def _by_name(names_by_reason):
    return {name: reason for reason, names in names_by_reason.items() for name in names.split()}


# These fail in float, before tsquant sees them. An entry in shrinking.py may cure one.
NO_TINY_VERSION = _by_name(
    {
        "a setting for each layer no longer fits the number of layers": "bailing_hybrid beit "
        "dinov2 dinov2_with_registers dory dots3_note dots3_note_text gemma3n gemma3n_text gemma4 "
        "gemma4_unified gemma4_unified_assistant kolibri1_1 neomme zamba",
        "its sizes no longer agree after shrinking": "donut-swin granitemoehybrid "
        "inkling2_loop_text inkling2_text mimo_v2_flash nemo_speechlm reformer swin swinv2 xlstm "
        "zamba2 zaya",
        "it is still too large after shrinking": "blt efficientnet encoder-decoder luke t5gemma "
        "t5gemma2 vibevoice_asr",
        "its default config lacks a setting or has an invalid one": "cohere_compass_text dbrx esm "
        "gemma4_assistant musicgen musicgen_melody qwen4_exp qwen4_exp_text",
        "its auto class cannot reload what it saved": "emu3 mllama",
        "its auto class cannot choose among several classes": "deit levit perceiver",
        "it takes other inputs than the rest of its family": "imagegpt shieldgemma2 siglip2 "
        "voxtral_realtime xmod",
        "its logits vanish with random weights": "mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2",
        "it returns no logits": "pp_lcnet",
        "it needs a library that the session does not install": "dinat timm_wrapper",
    }
)

# These dequantize a weight, and warn. docs/reference/compatibility.md gives the remedies.
FALLBACKS = {
    "mobilebert": "its head joins two weights along their inputs",
    "rwkv": "it rescales its weights in place",
}

# The export to compressed-tensors refuses these, with this message.
NOT_EXPORTED = _by_name(
    {
        "Llama 4 cannot be exported": "llama4 llama4_text",
        # The format holds no Conv1D layer, and these models have no other.
        "nothing to quantize": "gpt-sw3 gpt2 openai-gpt",
    }
)

# These are exported once some weights are left float, as the refusal advises.
PARTLY_EXPORTED = _by_name(
    {
        "the format cannot hold its experts as they are stored": "aria_text ergo gpt_oss "
        "granitemoe granitemoe_swa granitemoeshared hy_v4 inkling_text jetmoe lara_mini "
        "minimax_m3_vl_text",
        "it has an nn.MultiheadAttention": "gemma3 modernvbert phi4_multimodal siglip",
        "the format cannot hold the layers of its vision tower": "got_ocr2",
    }
)

UNREADABLE_EXPORTS = {"hrm_text": "Transformers splits its weights, and cannot split packed ones"}

# These cannot generate in float.
NO_GENERATION = _by_name({})

# These generate without a cache, because theirs no longer fits the layers after shrinking.
NO_CACHE = {"hrm_text", "jamba", "kimi_linear"}

# After `optimize_`, a part of each of these runs eagerly, and the first warning gives this cause.
PARTLY_EAGER = _by_name(
    {
        "its ops change with the sizes or the values of every input": "cpmant jamba jetmoe",
        "each call changes": "funnel recurrent_gemma",
        "its shapes depend on values": "led longformer",
        "it loops over the slices of a tensor": "kimi_linear",
        "it calls requires_grad_ of a tensor": "mra",
        "it calls __set__ of a tensor": "nllb-moe switch_transformers",
    }
)

# Their blocks hand values on outside their outputs, so calibration cannot skip finished blocks.
SHARED_STATE = set()

# Even when tiny, these save tens of gigabytes of activations for a backward pass.
TOO_LARGE_TO_CALIBRATE = {"kimi_linear"}
