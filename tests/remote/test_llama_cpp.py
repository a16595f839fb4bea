"""A real server on loopback, with a real model."""

import json
import os
import shutil
import socket
import subprocess
import time

import httpx
import pytest
import tiny
import torch
from runs import rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import ponder
from ponder import PonderError

PROGRAM = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs llama-server on PATH, or named in LLAMA_SERVER")
KEY = "a-key-for-this-test"


def write_gguf(name, path):
    """A Llama with SmolLM2's tokenizer, in llama.cpp's format."""
    import gguf

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_types([3 if n in tokenizer.added_tokens_decoder else 1 for n in range(config.vocab_size)])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, and transformers halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(key, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "model.gguf"
    write_gguf(tiny.REAL, path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY, "--ctx-size", "4096", "--log-disable"]
    with subprocess.Popen([PROGRAM, "--model", path, *options]) as server:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=8)) as http:
                while not http.get(f"http://127.0.0.1:{port}/health").is_success:
                    time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
    path.unlink()


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("PONDER_API_KEY", KEY)


@pytest.mark.parametrize("budgets", [{}, {"budgets": "0,1,6"}, {"budgets": "5", "thinking": "forcing"}])
def test_greedy_replies_are_the_engines(url, budgets, tmp_path):
    shared = {"data": "word-problems", "limit": 3, "temperature": 0, "max_tokens": 6, **budgets}
    ponder.eval(model=tiny.REAL, dtype="float32", out=tmp_path / "here", **shared)
    ponder.eval(url=url, tokenizer=tiny.REAL if budgets else None, out=tmp_path / "there", **shared)
    here, there = (
        {
            (row["id"], row["budget"]): [
                row["samples"][0][name] for name in ("response", "thinking_tokens", "completion_tokens")
            ]
            for row in rows(tmp_path / out, "samples")
        }
        for out in ("here", "there")
    )
    assert here == there


@pytest.mark.parametrize("budget", [{}, {"budget": 5, "tokenizer": tiny.REAL}])
def test_votes_have_confidence_and_a_run_can_be_extended(url, budget, tmp_path):
    shared = {"url": url, "data": "word-problems", "limit": 2, "max_tokens": 4, "out": tmp_path, **budget}
    ponder.eval(samples=2, **shared)
    assert ponder.eval(samples=3, **shared)["results"][0]["samples"] == 3
    assert all(2 < each["confidence"] < 30 for row in rows(tmp_path, "samples") for each in row["samples"])


@pytest.mark.parametrize("budget", [{}, {"budget": 30, "tokenizer": tiny.REAL}])
def test_a_reply_is_streamed(url, budget):
    shown = []
    with ponder.Chat(url=url, temperature=0, max_tokens=30, **budget) as chat:
        result = chat.say("What is the capital of France?", lambda part, text: shown.append(text))
    assert "".join(shown) == result["response"] == "The capital of France is Paris."
    assert len(shown) > 5


def test_a_wrong_key_is_named(url, monkeypatch):
    monkeypatch.setenv("PONDER_API_KEY", "another")
    with pytest.raises(PonderError, match="PONDER_API_KEY"):
        ponder.ask(url=url, question="Hi")
