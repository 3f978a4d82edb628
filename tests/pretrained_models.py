"""Transformers models with random weights, built without a download, and a GGUF writer."""

import importlib
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
TINY_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}


def generate_text(rng, word_count):
    """Return lines of random words, some of which have characters of several bytes."""
    syllables = ["ka", "lo", "mi", "ren", "tus", "é", "日", "on", "e", "sta", "7", "pli"]
    words = ("".join(rng.choice(syllables, rng.integers(1, 4))) for _ in range(word_count))
    return "".join(word + rng.choice([" ", ", ", ".\n"], p=[0.8, 0.1, 0.1]) for word in words)


def train_tokenizer(text, vocabulary_size, template=None, **settings):
    """Return a byte-level BPE tokenizer. `template` adds special tokens around each text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    if template:
        special_tokens = [(token, index) for index, token in enumerate(SPECIAL_TOKENS)]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=template, pair=f"{template} $B:1 <|end|>:1", special_tokens=special_tokens
        )
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer,
        pad_token="<|pad|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
        **settings,
    )


def build_model(class_name, seed=0, **settings):
    """Return a model of the Transformers class `class_name`, in eval mode."""
    model_class = getattr(transformers, class_name)
    torch.manual_seed(seed)
    return model_class(model_class.config_class(**settings)).eval()


def round_weights(model, bit_count, group_size=32):
    """Simulate quantization of the linear layers of the body, in place."""
    with torch.no_grad():
        for layer in model.base_model.modules():
            if isinstance(layer, torch.nn.Linear):
                groups = layer.weight.view(-1, group_size)
                scales = groups.abs().amax(1, keepdim=True) / (2 ** (bit_count - 1) - 1)
                groups.copy_((groups / scales).round() * scales)
    return model


def write_gguf(path, model, tokenizer, quantization="F16", pre_tokenizer="gpt-2"):
    """Save a Llama model with a byte-level BPE tokenizer, as llama.cpp reads it."""
    gguf = importlib.import_module("gguf")
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_name("model")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)

    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special_ids = tokenizer.added_tokens_decoder.keys()
    token_types = (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([token_types[index in special_ids] for index in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:
            # GGUF interleaves the two halves of each head, which rotary embeddings pair.
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        dtype = gguf.GGMLQuantizationType[quantization if values.ndim == 2 else "F32"]
        stored_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(stored_name, gguf.quantize(values, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
