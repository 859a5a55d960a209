"""The shapes of the models that the recipes name, so that plans for them need no download."""

import transformers

_LLAMA_3 = {
    "vocab_size": 128_256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def _shape(hidden, mlp, layers, heads):
    return {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}


def save_config(name, folder):
    gemma = {"vocab_size": 262_208, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024}
    smol = {
        "vocab_size": 49_152,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    }
    kind, values = {
        "meta-llama/Llama-3.1-8B-Instruct": ("LlamaConfig", _LLAMA_3 | _shape(4096, 14_336, 32, 32)),
        "meta-llama/Llama-3.1-70B-Instruct": ("LlamaConfig", _LLAMA_3 | _shape(8192, 28_672, 80, 64)),
        "google/gemma-3-12b-it": ("Gemma3Config", {"text_config": gemma | _shape(3840, 15_360, 48, 16)}),
        "HuggingFaceTB/SmolLM2-135M": ("LlamaConfig", smol | _shape(576, 1536, 30, 9)),
    }[name]
    getattr(transformers, kind)(**values).save_pretrained(folder)
    return str(folder)
