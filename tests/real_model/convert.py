"""`convert.py REPOSITORY FILE` writes a SmolLM2 model as GGUF. llama.cpp's own converter would need PyTorch."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy
import safetensors
from huggingface_hub import hf_hub_download


def describe(writer, config):
    for add, key in (
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
    ):
        add(config[key])


def add_vocabulary(writer, tokenizer):
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    control = {token["id"] for token in tokenizer["added_tokens"]}
    numbers = range(len(by_id))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([by_id[number] for number in numbers])
    writer.add_token_types([gguf.TokenType.CONTROL if n in control else gguf.TokenType.NORMAL for n in numbers])
    writer.add_token_merges(
        [" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["model"]["merges"]]
    )


def add_weights(writer, config, content):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    width = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in safetensors.deserialize(content):
        assert tensor["dtype"] == "BF16", name
        raw = numpy.frombuffer(tensor["data"], numpy.uint8)
        values = gguf.dequantize(raw, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Transformers rotates the two halves of a head against each other, and llama.cpp neighbouring rows.
            values = values[numpy.arange(len(values)).reshape(-1, 2, width // 2).transpose(0, 2, 1).ravel()]
        kind = gguf.GGMLQuantizationType["Q8_0" if values.ndim > 1 else "F32"]
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", gguf.quantize(values, kind), raw_dtype=kind)


def main(repository, target):
    with TemporaryDirectory(dir=Path(target).parent) as folder:
        config, tokenizer, weights = (
            Path(hf_hub_download(repository, name, local_dir=folder)).read_bytes()
            for name in ("config.json", "tokenizer.json", "model.safetensors")
        )
    writer = gguf.GGUFWriter(target, "llama")
    describe(writer, json.loads(config))
    add_vocabulary(writer, json.loads(tokenizer))
    add_weights(writer, json.loads(config), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
