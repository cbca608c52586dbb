"""`push_to_hub` and a load by name, against a Hub that this test serves on the loopback."""

import base64
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from checks import run_python
from decoders import decoder, quantized
from gguf_files import split_in_parts
from samples import logits, tiny_llama, token_ids
from vocabularies import export_with

import tsquant

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repository = f"{self.server.url}/someone/tiny"
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [file | mode for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    file = entry["value"]
                    self.server.files[file["path"]] = base64.b64decode(file["content"])
        commit = {"commitUrl": f"{repository}/commit/{COMMIT}", "commitOid": COMMIT}
        return self.answer({"url": repository, **commit})

    def do_GET(self):
        files, name = self.server.files, self.path.rpartition("/")[2]
        if "/tree/" in self.path:
            sizes = {path: len(content) for path, content in files.items()}
            entries = [{"type": "file", "path": p, "size": s, "oid": p} for p, s in sizes.items()]
            return self.answer(entries)
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": path} for path in files]
            return self.answer({"id": "someone/tiny", "sha": COMMIT, "siblings": siblings})
        if name not in files:
            return self.answer({}, 404, X_Error_Code="EntryNotFound")
        return self.answer(files[name], ETag=hashlib.sha1(files[name]).hexdigest())

    do_HEAD = do_GET


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def run_against(hub, script, tmp_path):
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "cache"),
        "HF_TOKEN": "for-the-mock",
        "HF_HUB_DISABLE_XET": "1",
        "no_proxy": "127.0.0.1",
    }
    return run_python("-c", script, cwd=tmp_path, env=os.environ | environment).stdout


def test_a_pushed_model_loads_by_name(hub, tmp_path):
    model = tiny_llama()
    model.save_pretrained(tmp_path / "float")
    torch.save(token_ids(), tmp_path / "ids.pt")
    script = """
import torch, tsquant, tsquant.cli
from transformers import AutoModelForCausalLM as Auto
model = Auto.from_pretrained("float", quantization_config=tsquant.TsQuantConfig("int4"))
model.push_to_hub("someone/tiny", max_shard_size="20kB")
torch.save(Auto.from_pretrained("someone/tiny")(torch.load("ids.pt")).logits, "logits.pt")
tsquant.cli.app(["inspect", "someone/tiny"])
"""
    output = run_against(hub, script, tmp_path)
    tsquant.quantize_(model, "int4")
    assert "model.safetensors.index.json" in hub.files
    assert torch.load(tmp_path / "logits.pt").equal(logits(model))
    assert "int4 g32" in output


@pytest.mark.slow
def test_gguf_files_load_by_name(hub, tmp_path):
    model = quantized(decoder(), "int4", target="gguf")
    whole = export_with(tmp_path / "whole.gguf", "gpt-2", model)
    parts = split_in_parts(whole, tmp_path / "split.gguf")
    hub.files |= {path.name: path.read_bytes() for path in (whole, *parts)}
    hub.files["config.json"] = model.config.to_json_string().encode()
    script = f"""
import tsquant, tsquant.cli
try:
    tsquant.from_pretrained("someone/tiny")
except ValueError as error:
    print(error)
split = tsquant.from_pretrained("someone/tiny", gguf_file="{parts[0].name}")
print(tsquant.summary(split).nbytes)
tsquant.cli.app(["inspect", "someone/tiny/whole.gguf"])
"""
    refusal, nbytes, *report = run_against(hub, script, tmp_path).splitlines()
    assert f"2 GGUF files: {parts[0].name}, whole.gguf" in refusal
    assert int(nbytes) == tsquant.summary(tsquant.from_pretrained(whole)).nbytes
    assert any("int4 g32" in line for line in report)
