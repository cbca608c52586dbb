"""Makes a tiny config for a Transformers architecture, by the usual names of its sizes."""

import transformers

_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "hidden_dim true_hidden_size intra_bottleneck_size pooler_hidden_size input_embedding_size "
    "output_embedding_size attention_hidden_size lru_width image_size",
    96: "intermediate_size d_ff ffn_dim n_inner dff d_inner encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size shared_intermediate_size shared_expert_intermediate_size "
    "dense_intermediate_size intermediate_size_mlp",
    128: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size",
    32: "moe_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank",
    16: "head_dim d_kv d_head v_head_dim kv_channels qk_head_dim "
    "state_size ssm_state_size mamba_d_state",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts "
    "n_routed_experts moe_num_experts chunk_size mamba_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_hidden_layers n_layer n_layers "
    "num_layers encoder_layers decoder_layers num_decoder_layers",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_PER_LAYER = (
    "layer_types",
    "mlp_layer_types",
    "layers_block_type",
    "no_rope_layers",
    "num_attention_heads_per_layer",
)
# Settings that an architecture's defaults lack, or that must agree with the sizes above.
_CHANGES = {
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 16, "attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma4_text": {"per_layer_config": {}},
    "gemma4_unified_text": {"per_layer_config": {}},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 2]],
        "attention_layers": ["global", "local"] * 2,
    },
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 4},
}


def _shrink(fields):
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrink(value)
        elif type(value) is int and name in _SIZE_OF:
            value = _SIZE_OF[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            value = value if value < 3 else 90 + value % 38
        elif isinstance(value, list) and name in _PER_LAYER:
            value = value[:4]
        small[name] = value
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def tiny_config(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    fields = _shrink(config_class().to_dict()) | _CHANGES.get(model_type, {})
    config = config_class.from_dict(fields)
    config.use_cache, config.num_labels = False, 32
    return config
