"""`tsquant serve` in a real process, with the real `openai` client."""

import json
import re
import signal
import socket
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import openai
import psutil
import pytest
import transformers
from checks import run_python
from servers import PATIENCE_SECONDS, needs_the_server, running
from talkers import greedy_answer, save_talker, talker, tokenizer_with, user

from tsquant.integrations.transformers import serving

CONTEXT = 8192
BATCHING = "--continuous-batching"
HELLO = [user("Hello")]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((), id="in turn", marks=needs_the_server),
        pytest.param((BATCHING,), id="batching", marks=needs_the_server),
    ],
)
def server(request, tmp_path_factory):
    source = save_talker(tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT)
    with running(source, *request.param) as server:
        server.model = transformers.AutoModelForCausalLM.from_pretrained(source)
        yield server
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert not re.search("Traceback|leaked|tsquant: ", server.log.read_text())


def ask(server, messages=HELLO, **options):
    options = {"model": server.name, "max_tokens": 8} | options
    return server.client.chat.completions.create(messages=messages, **options)


def text_of(answer):
    if isinstance(answer, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def refusal(server, path, data):
    request = urllib.request.Request(server.url + path, data, {"Content-Type": "application/json"})
    with pytest.raises(HTTPError) as error:
        urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)
    return error.value.code, json.load(error.value)["error"]["message"]


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_each_route_gives_the_models_answer(server):
    expected, client = greedy_answer(server.model, HELLO, 8), server.client
    whole = ask(server)
    assert (text_of(whole), whole.model) == (expected, server.name)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (8, "length")
    assert text_of(ask(server, stream=True)) == expected
    response = client.responses.create(model=server.name, input="Hello", max_output_tokens=8)
    assert response.output_text == expected
    prompt = tokenizer_with().apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    completion = client.completions.create(model=server.name, prompt=prompt, max_tokens=8)
    assert completion.choices[0].text == expected


def test_several_clients_get_their_own_answers(server):
    chats = [[user("lemons " * count)] for count in range(1, 9)]
    expected = [greedy_answer(server.model, chat, 16) for chat in chats]
    assert len(set(expected)) > 4
    with ThreadPoolExecutor(len(chats)) as pool:
        streams = pool.map(lambda chat: ask(server, chat, stream=True, max_tokens=16), chats)
        assert list(pool.map(text_of, streams)) == expected


def test_a_request_chooses_how_to_sample(server):
    greedy = text_of(ask(server, max_tokens=24))

    def sampled(**options):
        return text_of(ask(server, max_tokens=24, **options))

    assert greedy != sampled(temperature=2, seed=1) == sampled(temperature=2, seed=1)
    assert sampled(temperature=2, seed=2) != sampled(temperature=2, seed=1)
    for options in ({"temperature": 0}, {"temperature": 1e-45}, {"top_p": 0}, {"top_p": 1e-9}):
        assert sampled(**{"temperature": 2} | options) == greedy


def test_options_that_batching_lacks_work_or_are_refused(server):
    greedy, (letter,) = text_of(ask(server)), tokenizer_with().encode("q")
    stop = greedy[3:6]
    for options, check in (
        ({"stop": stop}, lambda text: text == greedy.partition(stop)[0]),
        ({"stop": [stop, "Q"], "stream": True}, lambda text: text == greedy.partition(stop)[0]),
        ({"stop": greedy[-2:] + "Q", "stream": True}, lambda text: text == greedy),
        ({"logit_bias": {letter: 100}}, lambda text: text == "q" * 8),
        ({"frequency_penalty": -0.99}, lambda text: text != greedy),
    ):
        if server.flags:
            with pytest.raises(openai.BadRequestError, match=f"not supported with {BATCHING}"):
                ask(server, **options)
        else:
            assert check(text_of(ask(server, **options))), options


def test_options_that_change_nothing_are_accepted(server):
    idle = {"n": 1, "user": "a", "stop": [], "logit_bias": {}, "presence_penalty": 0}
    assert text_of(ask(server, **idle, frequency_penalty=0)) == text_of(ask(server))


def work_until_idle(process, action):
    """Returns the processor seconds that `process` spends from the start of `action`."""
    start = sum(process.cpu_times()[:2])
    action()
    before, now = -1, sum(process.cpu_times()[:2])
    while now - before > 0.015:
        time.sleep(0.2)
        before, now = now, sum(process.cpu_times()[:2])
    return now - start


def test_a_client_that_leaves_stops_its_answer(server):
    def leave_a_stream():
        with ask(server, stream=True, max_tokens=CONTEXT) as stream:
            assert any(chunk.choices[0].delta.content for chunk in stream)

    def give_up_waiting():
        with pytest.raises(openai.APITimeoutError):
            ask(server, max_tokens=CONTEXT, timeout=0.05)

    sixteenth = work_until_idle(server.engine, lambda: ask(server, max_tokens=CONTEXT // 16))
    for leave in (leave_a_stream, give_up_waiting):
        assert work_until_idle(server.engine, leave) < 8 * sixteenth
    assert text_of(ask(server)) == greedy_answer(server.model, HELLO, 8)


def test_the_context_limits_the_prompt_and_the_answer(server):
    def complete(length, **options):
        prompt = "Q" * length
        return server.client.completions.create(model=server.name, prompt=prompt, **options)

    last = complete(CONTEXT - 2, max_tokens=100)
    assert (last.usage.total_tokens, last.choices[0].finish_reason) == (CONTEXT, "length")
    with pytest.raises(openai.BadRequestError, match="has 8,192 tokens, and the context holds"):
        complete(CONTEXT)
    with pytest.raises(openai.BadRequestError, match="the prompt is too long"):
        ask(server, [user("Q" * CONTEXT)], stream=True)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
BAD_CHATS = [
    ({"messages": None}, "the request has no messages"),
    ({"messages": []}, "messages: List should have at least 1 item"),
    ({"messages": "Hello"}, "messages: Input should be a valid list"),
    ({"messages": [{"content": "Hello"}]}, "lack the field 'role'"),
    ({"messages": [user(5)]}, "the messages cannot be read"),
    ({"messages": [user("\ud800")]}, "the messages cannot be read"),
    ({"messages": [user([IMAGE])]}, "reads only text, and not image_url"),
    ({"max_tokens": 0}, "max_tokens: Input should be greater"),
    ({"max_tokens": "many"}, "max_tokens: Input should be a valid integer"),
    ({"temperature": -1, "stream": True}, "temperature: Input should be greater"),
    ({"temperature": float("nan")}, "temperature: Input should be a finite number"),
    ({"seed": 1 << 70}, "seed: Input should be less"),
    ({"messages": [{"role": 5, "content": "a"}]}, "a role must be a string"),
    ({"messages": [{"role": "user"}]}, "lack the field 'content'"),
    ({"logit_bias": {"999999": 1}, "stream": True}, "logit_bias"),
    ({"n": 0}, "n: Input should be greater"),
    ({"n": 2}, "n is not supported"),
    ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
    ({"colour": "red"}, "Unexpected fields"),
]


def test_a_malformed_request_is_refused_with_its_cause(server):
    cases = [("chat/completions", {"messages": HELLO} | body, cause) for body, cause in BAD_CHATS]
    cases += [
        ("chat/completions", [], "must be a JSON object"),
        ("completions", {"prompt": ""}, "prompt: String should have at least 1"),
        ("completions", {"prompt": "\ud800"}, "prompt: Input should be a valid string"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        ("completions", {"prompt": "a", "logprobs": 0}, "logprobs is not supported"),
        ("responses", {"input": [user("a"), {"type": "function_call"}]}, "input cannot be read"),
        ("responses", {"input": "a", "previous_response_id": "b"}, "previous_response_id is not"),
    ]
    for path, body, cause in cases:
        status, message = refusal(server, f"/v1/{path}", json.dumps(body).encode())
        assert (status, cause in message) == (400, True), (body, message)
    assert refusal(server, "/v1/chat/completions", b'{"messages": [')[0] == 400
    assert text_of(ask(server)) == greedy_answer(server.model, HELLO, 8)


def test_no_request_reaches_another_model(server, tmp_path):
    other = save_talker(tmp_path)
    assert [each.id for each in server.client.models.list()] == [server.name]
    bodies = {
        "chat/completions": {"messages": HELLO},
        "completions": {"prompt": "a"},
        "responses": {"input": "a"},
    }
    for path, body in bodies.items():
        for extra, cause in (
            ({"model": other}, f"pinned to '{server.name}'"),
            ({"generation_config": json.dumps({"custom_generate": other})}, "generation_config"),
            ({"chat_template_kwargs": {"chat_template": other}}, "may not set chat_template"),
        ):
            status, message = refusal(server, f"/v1/{path}", json.dumps(body | extra).encode())
            assert (status, cause in message) == (400, True), message
    for path in ("/load_model", "/reset", "/v1/audio/transcriptions", "/v1/systemone"):
        assert refusal(server, path, json.dumps({"model": other}).encode())[0] == 404
    assert server.engine.is_running()


@needs_the_server
@pytest.mark.slow
def test_a_float_model_without_a_template_completes_text_until_its_process_dies(tmp_path):
    talker().save_pretrained(tmp_path)
    tokenizer_with(None).save_pretrained(tmp_path)
    with running(str(tmp_path)) as server:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            ask(server)
        completion = server.client.completions.create(model=server.name, prompt="a", max_tokens=4)
        assert len(completion.choices[0].text) == 4
        server.engine.kill()
        assert server.process.wait(PATIENCE_SECONDS) == 1
        assert "error: the model's process has stopped" in server.log.read_text()


@needs_the_server
@pytest.mark.slow
def test_a_model_that_cannot_be_batched_is_refused(tmp_path):
    source = save_talker(tmp_path, kind="lfm2", layer_types=["conv"])
    errors = run_python("-m", "tsquant", "serve", source, "--port", 0, BATCHING, succeeds=False)
    assert f"{BATCHING} does not suit this model" in errors.stderr
    assert "Traceback" not in errors.stderr


@needs_the_server
def test_a_busy_port_and_a_missing_model_are_reported(run):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        error = run("serve", "float", "--port", port, status=1)
    assert f"cannot listen on 127.0.0.1, port {port}: Address already in use" in error
    assert "./absent does not exist" in run("serve", "./absent", "--port", 0, status=1)
    assert "float has no tokenizer" in run("serve", "float", "--port", 0, status=1)


def test_batching_is_refused_with_a_quantized_cache(run):
    assert "its own paged cache" in run("serve", "float", BATCHING, "--kv-cache", "int8", status=1)


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "tsquant[serve]: pip install uvicorn" in run("serve", "float", status=1)


def test_an_old_transformers_is_refused(run, monkeypatch):
    monkeypatch.setattr(serving.transformers, "__version__", "5.24.1")
    assert "pip install 'transformers>=5.25'" in run("serve", "float", status=1)
