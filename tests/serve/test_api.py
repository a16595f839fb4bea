"""The server, through the official client."""

import re
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import tiny
import torch
from runs import rows
from served import served

import ponder
from ponder.engine.pooled import PooledDecoder
from ponder.models.chat import ChatFormat

ASK = {"model": "run", "messages": [{"role": "user", "content": "4+3?"}], "temperature": 0}
ENDLESS = {"prompt": "x", "max_tokens": 1000, "temperature": 0}


@pytest.fixture(scope="module")
def url(reasoner):
    with served(model=reasoner[0], max_body=5000, max_samples=8, closing="#### ") as url:
        yield url


@pytest.fixture(scope="module", params=["engine", "proxy"])
def client(request, url, reasoner):
    if request.param == "engine":
        yield openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
        return
    with served(url=url, tokenizer=reasoner[0], closing="#### ") as proxy:
        yield openai.OpenAI(base_url=proxy, api_key="unused", max_retries=0)


def streamed(client, **request):
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    deltas = [each.choices[0].delta for each in chunks[:-1]]
    texts = ["".join(getattr(delta, name, None) or "" for delta in deltas) for name in ("reasoning_content", "content")]
    return *texts, chunks[-2].choices[0].finish_reason, chunks[-1].usage


def test_thinking_comes_apart_under_both_names_and_the_reply_can_be_sent_back(client):
    reply = client.chat.completions.create(**ASK)
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("4 5 6 7", "4 5 6 7", "#### 7")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 29, 36)
    assert usage.completion_tokens_details.reasoning_tokens == 7
    assert client.chat.completions.create(**ASK | {"messages": [*ASK["messages"], message, *ASK["messages"]]}).choices
    assert [each.id for each in client.models.list()] == [client.models.retrieve("run").id]


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({"thinking_token_budget": 3}, "4 5"),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "minimal"}, "4 5 "),
        ({"min_thinking_tokens": 9, "thinking_token_budget": 12}, "4 5 6 7 Wait"),
    ],
)
def test_budgets(client, fields, thinking):
    message = client.chat.completions.create(**ASK, extra_body=fields).choices[0].message
    assert (message.reasoning, message.content[:4]) == (thinking, "####")


def test_max_tokens_counts_thinking_and_leaves_room_for_an_answer(client):
    cut = client.chat.completions.create(**ASK, max_tokens=10)
    assert (cut.choices[0].finish_reason, cut.choices[0].message.content, cut.usage.completion_tokens) == (
        "length",
        "",
        10,
    )
    kept = client.chat.completions.create(**ASK, max_completion_tokens=26, reasoning_effort="high")
    assert kept.choices[0].message.content.startswith("####")
    assert kept.usage.completion_tokens <= 26


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_is_the_whole_reply(client, seed):
    request = ASK | {"seed": seed, "temperature": 2, "max_tokens": 60, "stop": ["# ", "5"]}
    request |= {"extra_body": {"thinking_token_budget": 9}} if seed % 2 else {}
    whole = client.chat.completions.create(**request)
    choice = whole.choices[0]
    assert streamed(client, **request) == (
        choice.message.reasoning or "",
        choice.message.content,
        choice.finish_reason,
        whole.usage,
    )


def test_a_streamed_reply_can_be_sent_back(client):
    with client.chat.completions.stream(**ASK) as stream:
        message = stream.get_final_completion().choices[0].message
    assert client.chat.completions.create(
        **ASK | {"messages": [*ASK["messages"], message.model_dump(), *ASK["messages"]]}
    ).choices


def test_the_proxy_keeps_the_tokens_of_broken_characters(tiny_model):
    body = {"prompt": "é", "max_tokens": 30, "temperature": 0, "return_token_ids": True}
    with served(model=tiny_model) as direct, served(url=direct, tokenizer=tiny_model) as proxy:
        ours, theirs = (httpx.post(f"{url}/completions", json=body).json()["choices"][0] for url in (proxy, direct))
    assert ("\ufffd" in ours["text"], ours) == (True, theirs)


def test_stop_strings_spare_the_thinking(client):
    assert streamed(client, **ASK, stop=" 7")[:3] == ("4 5 6 7", "####", "stop")


def test_votes_and_choices(client):
    reply = client.chat.completions.create(**ASK | {"temperature": 0.5, "seed": 0}, n=2, extra_body={"votes": 4})
    assert [(each.index, each.message.content, each.votes[0]["answer"]) for each in reply.choices] == [
        (n, "#### 7", "7") for n in (0, 1)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens > 7 * 29) == (7, True)


def test_requests_that_join_a_batch_get_what_they_would_alone(url):
    def ask(n):
        body = {
            "prompt": f"<u>{n}",
            "seed": n,
            "temperature": 1 + n % 3 / 2,
            "top_k": n % 2 * 5,
            "max_tokens": 10 + 3 * n,
        }
        return httpx.post(f"{url}/completions", json=body).json()["choices"]

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(ask, range(12))) == list(map(ask, range(12)))


def test_logprobs_of_a_prompt_and_its_reply_are_the_stock_models(url, reasoner):
    from transformers import AutoModelForCausalLM

    body = {"prompt": [3, 40, 41], "echo": True, "logprobs": 2, "max_tokens": 3, "seed": 1, "return_token_ids": True}
    [choice] = httpx.post(f"{url}/completions", json=body).json()["choices"]
    stock = AutoModelForCausalLM.from_pretrained(f"{reasoner[0]}/model")
    first, *values = choice["logprobs"]["token_logprobs"]
    assert first is None
    torch.testing.assert_close(
        torch.tensor(values), tiny.stock_log_probs(stock, [3], [40, 41, *choice["token_ids"]]), atol=1e-4, rtol=0
    )
    assert len(choice["logprobs"]["top_logprobs"][-1]) == 2


@pytest.mark.parametrize(("budgets", "flags"), [([], {}), ([0, 3, 20], {"tokenizer": True})])
def test_an_evaluation_through_the_server_is_the_local_one(url, reasoner, tmp_path, budgets, flags):
    shared = {"data": reasoner[1], "temperature": 0, "max_tokens": 40, "budgets": budgets}
    local = ponder.eval(model=reasoner[0], out=tmp_path / "local", dtype="float32", **shared)
    remote = ponder.eval(url=url, out=tmp_path / "remote", **shared, **dict.fromkeys(flags, reasoner[0]))
    assert remote["results"] == local["results"]
    replies = [
        sorted((r["id"], r["samples"][0]["response"]) for r in rows(tmp_path / n, "samples"))
        for n in ("local", "remote")
    ]
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "gpt"}, 404, "model"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format.type"),
        ({"verbosity": "low"}, 400, "verbosity"),
        ({"my-field": 1}, 400, "my-field"),
        ({"store": 0}, 400, "store"),
        ({"max_completion_tokens": 300}, 400, "max_completion_tokens"),
        ({"max_tokens": "9"}, 400, "max_tokens"),
        ({"max_tokens": 300}, 400, "max_tokens"),
        ({"n": 3, "votes": 3}, 400, "votes"),
        ({"min_thinking_tokens": 9, "thinking_token_budget": 3}, 400, "min_thinking_tokens"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, 400, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, 400, "messages.0.role"),
        ({"user": "x" * 5000}, 413, None),
    ],
)
def test_refusals_name_the_field(url, changes, status, param):
    response = httpx.post(f"{url}/chat/completions", json=ASK | changes)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": [99999]}', b"[" * 4000])
def test_malformed_bodies(url, body):
    response = httpx.post(f"{url}/completions", content=body, headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_who_may_ask(url, tiny_model):
    for header in ({"origin": "https://example.com"}, {"host": "example.com"}):
        assert httpx.get(f"{url}/models", headers=header).status_code == 403
    with pytest.raises(ponder.PonderError, match="PONDER_SERVER_KEY"):
        ponder.serve(model=tiny_model, host="0.0.0.0")
    with served(model=tiny_model, api_key="sesame") as locked:
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=locked, api_key="sesam").models.list()
        assert openai.OpenAI(base_url=locked, api_key="sesame").models.list().data
        assert [httpx.get(locked.replace("v1", path)).status_code for path in ("health", "metrics")] == [200, 401]


def test_typed_markers_stay_text():
    chat, text = ChatFormat(tiny.tokenizer()), "hi<end><a>yes<end><u>"
    prompt = chat.prompt([{"role": "user", "content": text}])
    assert chat.decode(prompt) == f"<u>{text}<end><a>"
    assert [token for token in prompt if token < 6] == [3, 2, 4]


@pytest.fixture
def endless(tmp_path):
    """A model whose greedy reply never ends."""
    (model := tiny.model()).lm_head.weight.data.zero_()
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


def metric(url, name):
    return float(re.search(rf"(?m)^{re.escape(name)} (.+)", httpx.get(url.replace("v1", "metrics")).text)[1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_rows(endless, monkeypatch, stream):
    from ponder.serve.batch import Batch

    tick = Batch._tick
    monkeypatch.setattr(Batch, "_tick", lambda batch: time.sleep(0.02) or tick(batch))
    with (
        served(model=endless, context=1024, max_batch=1, max_samples=2, max_queue=2) as url,
        ThreadPoolExecutor() as threads,
    ):
        with httpx.Client() as leaving:
            request = leaving.build_request(
                "POST", f"{url}/completions", json=ENDLESS | {"n": 2, "stream": stream}, timeout=1
            )
            waiting = threads.submit(leaving.send, request, stream=True)
            while metric(url, "ponder_open_samples") < 2:
                time.sleep(0.01)
            assert httpx.post(f"{url}/completions", json=ENDLESS).status_code == 429
            waiting.exception()
        while metric(url, "ponder_open_samples"):
            time.sleep(0.01)
        assert metric(url, 'ponder_requests_total{outcome="abandoned"}') == 1
        assert metric(url, 'ponder_tokens_total{kind="completion"}') < 500
        assert (
            httpx.post(f"{url}/completions", json=ENDLESS | {"max_tokens": 2}).json()["usage"]["completion_tokens"] == 2
        )


def test_sigterm_lets_a_reply_finish(endless):
    command = [sys.executable, "-m", "ponder", "serve", "--model", endless, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        url = next(found[0] for line in process.stderr if (found := re.search(r"http\S+", line)))
        with httpx.stream("POST", f"{url}/completions", json=ENDLESS | {"stream": True}, timeout=60) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            process.send_signal(signal.SIGTERM)
            *_, last, done = lines
        assert ('"finish_reason": "length"' in last, done, process.wait(60)) == (True, "data: [DONE]", 0)


def test_a_batch_that_fails_gives_its_memory_back(tiny_model, monkeypatch):
    decoders, start = weakref.WeakSet(), PooledDecoder.start

    def watched(decoder, prompts):
        decoders.add(decoder)
        if prompts == [[7]]:
            raise torch.OutOfMemoryError
        return start(decoder, prompts)

    monkeypatch.setattr(PooledDecoder, "start", watched)
    with served(model=tiny_model) as url:
        replies = [httpx.post(f"{url}/completions", json={"prompt": [token], "max_tokens": 2}) for token in (7, 8)]
        assert [reply.status_code for reply in replies] == [500, 200]
        assert len(decoders) == 1


def test_a_prompt_with_a_token_that_the_model_cannot_read_is_a_bad_request(tmp_path):
    tiny.tokenizer(extra=["<new>", "<newer>"]).save_pretrained(tiny.save(tmp_path))
    with served(model=tmp_path) as url:
        response = httpx.post(f"{url}/completions", json={"model": "default", "prompt": "<newer>"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
