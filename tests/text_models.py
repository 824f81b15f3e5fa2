"""Tiny tokenizers and checkpoints for text."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

WORDS = {"?": 0, "user": 1, "assistant": 2, "|": 3, "a": 4, "b": 5}
SIZES = {"vocab_size": 8, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]


def tokenizer_of(words=WORDS, separator=None, **settings):
    """The first word stands for any that is unknown. A `separator` starts each text, as BERT's special tokens do."""
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, next(iter(words))))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if separator:
        single, pair = f"{separator} $A", f"{separator} $A {separator} $B:1"
        inner.post_processor = tokenizers.processors.TemplateProcessing(single, pair, [(separator, words[separator])])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)


def save_bert(model_class, folder="m", **config):
    torch.manual_seed(0)
    tokenizer = tokenizer_of(separator="|", pad_token="?", model_input_names=WITH_TYPES)
    tokenizer.save_pretrained(folder)
    model_class(transformers.BertConfig(**SIZES | config)).save_pretrained(folder)
    return model_class.from_pretrained(folder), tokenizer


def save_embedder(folder="m", pooling=(), most_tokens=6, **whole):
    """In the layout of sentence-transformers 2, which most checkpoints on the hub have."""
    save_bert(transformers.BertModel, folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode": "mean", **dict(pooling)},
        "sentence_bert_config.json": {"max_seq_length": most_tokens, "do_lower_case": False},
        "config_sentence_transformers.json": whole,
    }
    Path(folder, "1_Pooling").mkdir(exist_ok=True)
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))


def texts(count):
    """No two are the same."""
    return [" ".join("ab"[int(digit)] for digit in f"{number:b}"[1:]) for number in range(2, count + 2)]
