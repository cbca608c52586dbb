"""Calibration and evaluation files, in the forms in which datasets are saved."""

import json

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import tsquant
from tsquant.cli import texts
from tsquant.cli.texts import records

EACH = "{% for m in messages %}<{{ m.role }}>BODY{% endfor %}"
STRINGS = EACH.replace("BODY", "{{ m.content }}")
PARTS = EACH.replace("BODY", "{% for part in m.content %}{{ part.text }}{% endfor %}")
CALLS = "{{ m.content }}{% for c in m.tool_calls %}[{{ c.function.name }} ARGUMENTS]{% endfor %}"
TOOLS = "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
TOOLS += EACH.replace("BODY", CALLS)


@pytest.fixture
def read(tmp_path):
    def read(content, template=STRINGS, name="data.json", characters=1 << 20):
        core = Tokenizer(models.WordLevel({"a": 0}, "a"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
        text = content if isinstance(content, str) else json.dumps(content)
        (path := tmp_path / name).write_text(text, "utf-8")
        return texts._read(path, tokenizer, characters)

    return read


def turn(role, content, **rest):
    return {"role": role, "content": content, **rest}


def part(text):
    return {"type": "text", "text": text}


WORDS = [f'é {number} "],\n' + "x" * number for number in range(300)]
ROWS = [None, {}, {"id": "7", "text": None}, *({"text": each} for each in WORDS), {"text": " "}, ""]
LAYOUTS = {
    "lines": "\n".join(map(json.dumps, ROWS)),
    "array": json.dumps(ROWS),
    "pretty array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "pretty objects": "\r\n".join(json.dumps(row, indent=2) for row in ROWS),
    "arrays on lines": f"[]\n{json.dumps(WORDS[:9])}\n{json.dumps(WORDS[9:])}\n",
}


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_text(read, layout, name):
    assert read(LAYOUTS[layout], name=name) == "\n\n".join(WORDS)


CHAT = [turn("user", "Sum 1\n2"), turn("assistant", "3")]
SHAPES = {
    "messages": {"messages": CHAT, "text": None, "tools": None},
    "bare": CHAT,
    "capitals": [each | {"role": each["role"].title()} for each in CHAT],
    "encoded": {"messages": json.dumps(CHAT)},
    "parts": {"messages": [turn("user", [part("Sum "), part("1"), part("2")]), CHAT[1]]},
    "nulls": {"messages": [turn("system", None), CHAT[0], CHAT[1] | {"tool_calls": None}]},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Sum 1\n2"}, {"from": "gpt", "value": "3"}]
    },
    "completion": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "alpaca": {"instruction": "Sum 1", "input": "2", "output": "3"},
    "dolly": {"instruction": "Sum 1", "context": "2", "response": "3"},
    "question": {"question": "Sum 1\n2", "answer": "3"},
}


@pytest.mark.parametrize("template", [STRINGS, PARTS], ids=["strings", "parts"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_conversation_gives_the_same_text(read, shape, template):
    expected = "<user>Sum 1\n2<assistant>3"
    assert read(SHAPES[shape], template) == read([SHAPES[shape]], template) == expected


def test_pairs_as_plain_text(read):
    assert read({"prompt": "The sky", "completion": " is blue"}) == "The sky is blue"
    assert read(SHAPES["alpaca"], template=None) == "Sum 1\n2\n3"


@pytest.mark.parametrize("tools", [["search", "add"], "none", 2])
def test_other_columns_do_not_make_a_chat_unreadable(read, tools):
    with pytest.warns(tsquant.TsQuantWarning, match="tools are left out"):
        assert read({"messages": [turn("user", "a")], "tools": tools, "system": True}) == "<user>a"


@pytest.mark.parametrize("key", ["tool_calls", "function_call"])
@pytest.mark.parametrize("value", ["none", "None", "null", "", "[]", False])
def test_a_placeholder_means_no_tool_calls(read, key, value):
    assert read([CHAT[0], CHAT[1] | {key: value}]) == "<user>Sum 1\n2<assistant>3"


@pytest.mark.parametrize("value", ["search(sky)", 2])
def test_tool_calls_that_are_not_json_are_left_out_with_a_warning(read, value):
    with pytest.warns(tsquant.TsQuantWarning, match="tool_calls is left out"):
        assert read([CHAT[0], CHAT[1] | {"tool_calls": value}]) == "<user>Sum 1\n2<assistant>3"


def test_a_system_prompt_and_a_history(read):
    record = {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"}
    assert read(record) == "<system>s<user>a<assistant>b<user>c<assistant>d"


CALL = {"name": "sky", "arguments": '{"at": "Zürich"}'}
ASKING = {
    "strings": turn("assistant", None, tool_calls=[{"type": "function", "function": CALL}]),
    "objects": {"role": "assistant", "tool_calls": [CALL | {"arguments": {"at": "Zürich"}}]},
    "older": turn("assistant", None, function_call=CALL),
    "sharegpt": {"from": "function_call", "value": json.dumps(CALL)},
}
NATIVE = '(sky)<user>Rain?<assistant>[sky {"at": "Zürich"}]<tool>{"mm": 0}'
AS_TEXT = (
    '<user>{"type": "function", "function": {"name": "sky"}}\nRain?'
    '<assistant>{"name": "sky", "arguments": {"at": "Zürich"}}<tool>{"mm": 0}'
)
TEMPLATES = {
    "takes objects": (TOOLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}"), NATIVE),
    "takes strings": (TOOLS.replace("ARGUMENTS", "{{ c.function.arguments }}"), NATIVE),
    "ignores tools": (STRINGS, AS_TEXT),
    "ignores results": (
        STRINGS.replace("in messages", "in messages if m.role != 'tool'"),
        AS_TEXT.replace("<tool>", "<user>"),
    ),
}


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("form", ASKING)
def test_tools_calls_and_results_reach_the_text(read, form, template):
    messages = [turn("user", "Rain?"), ASKING[form], turn("tool", {"mm": 0})]
    template, expected = TEMPLATES[template]
    assert read({"messages": messages, "tools": '[{"name": "sky"}]'}, template) == expected


def test_what_is_left_out_is_reported_once(read):
    picture = {"type": "image_url", "image_url": {"url": "cat.png"}}
    record = {
        "messages": [turn("user", [picture, part("a")]), turn("assistant", "b", thinking="?")]
    }
    with pytest.warns(tsquant.TsQuantWarning) as caught:
        assert read([record] * 2) == "<user>a<assistant>b\n\n<user>a<assistant>b"
    images, reasoning = (str(each.message) for each in caught)
    assert "image parts are left out, since only text is read (first on line 1, record 1)" in images
    assert "leaves out the reasoning" in reasoning


REFUSED = {
    '["a",\n{"text": 1}]': 'line 2, record 2: "text" is not a string: 1',
    '"a"\n{"text": "b"\n{"text": "c"}\n': "line 2: not valid JSON .* on line 3",
    '["a", "b"': "line 1: the array is never closed",
    '{"données": ["a"]}': r'line 1: .* its keys are \["données"\]',
    '"a"\n"\\ud800"': "line 2: .*ud800.* is not UTF-8",
    "[" * 100_000: "line 1: .*nested too deeply",
    '[null, {"text": ""}]': "it holds no text",
    json.dumps([turn("user", [{"type": "odd"}])]): 'line 1: message 1: .*"odd"',
    json.dumps([turn("assistant", "", function_call=CALL | {"arguments": "{"})]): "not valid JSON",
}


@pytest.mark.parametrize("content", REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_the_line_and_the_cause(read, content):
    with pytest.raises(ValueError, match=REFUSED[content]):
        read(content)


def test_a_template_that_loses_text_in_every_form_is_refused(read):
    with pytest.raises(ValueError, match="line 1: the chat template leaves out message 2"):
        read(CHAT, "{{ messages[0].content }}")


def test_only_the_start_of_an_array_is_read(read):
    assert read("[" + '"abcd",' * 10_000 + "broken", characters=8) == "abcd\n\nabcd"


def test_limits(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 10_000)
    with pytest.raises(ValueError, match="record 2: the record is longer than 10,000"):
        read(["a", "b" * 100_000])
    monkeypatch.setattr(texts, "_MAX_EMPTY_RECORDS", 100)
    assert read([*[None] * 100, "a"] * 2) == "a\n\na"
    with pytest.raises(ValueError, match="line 101: more than 100 records in a row"):
        read("null\n" * 200)
