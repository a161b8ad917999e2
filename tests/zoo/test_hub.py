"""``push_to_hub`` and ``load_from_hub``, against a mock Hub on 127.0.0.1."""

import base64
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.zoo.helpers import get_weights, load_model, run_command, run_suggested_command, zoo

# isort: split
import huggingface_hub
from huggingface_hub import constants


class MockHubHandler(BaseHTTPRequestHandler):
    """The routes that the Zoo's scripts use. ``server.repositories`` maps an id to its files."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            repo_id = "{organization}/{name}".format(**json.loads(body))
            self.server.repositories.setdefault(repo_id, {".gitattributes": b"*.zip binary\n"})
            self.send_json({"url": f"{constants.ENDPOINT}/{repo_id}"})
        elif "/preupload/" in self.path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            self.send_json({"files": files})
        elif match := re.match("/api/models/(.+)/commit/", self.path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    content = base64.b64decode(line["value"]["content"])
                    self.server.repositories[match[1]][line["value"]["path"]] = content
            commit = self.get_commit(match[1])
            self.send_json({"commitUrl": f"{constants.ENDPOINT}/{match[1]}/commit/{commit}", "commitOid": commit})
        else:
            self.send_json({})  # The validation of the model card.

    def do_GET(self):
        match = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)/?(\w*)/?[^/?]*/?([^?]*)", self.path)
        repo_id, route, filename = match.groups()
        files = self.server.repositories.get(repo_id)
        if files is None:
            self.send_content(b"", 404, {"X-Error-Code": "RepoNotFound"})
        elif route == "tree":
            self.send_json(
                [
                    {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for name, content in files.items()
                ]
            )
        elif route != "resolve":
            siblings = [{"rfilename": name} for name in files]
            self.send_json({"id": repo_id, "sha": self.get_commit(repo_id), "siblings": siblings})
        elif filename in files:
            etag = hashlib.sha1(files[filename]).hexdigest()
            self.send_content(files[filename], 200, {"ETag": etag, "X-Repo-Commit": self.get_commit(repo_id)})
        else:
            self.send_content(b"", 404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def get_commit(self, repo_id):
        return hashlib.sha1(b"".join(self.server.repositories[repo_id].values())).hexdigest()

    def send_json(self, data):
        self.send_content(json.dumps(data).encode(), 200, {"Content-Type": "application/json"})

    def send_content(self, content, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def repositories(monkeypatch, tmp_path):
    """Starts the mock, points huggingface_hub at it, and blocks every other address."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.repositories = {}
    endpoint = f"http://127.0.0.1:{server.server_port}"
    blocked_addresses = []
    getaddrinfo = socket.getaddrinfo

    def resolve_mock_only(host, port, *args, **kwargs):
        if (host, port) != server.server_address:
            blocked_addresses.append((host, port))
            raise AssertionError(f"A test tried to reach {host}:{port}.")
        return getaddrinfo(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_only)
    overrides = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 10,  # The environment may set one that is too large for a socket.
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,  # Its client is native code, which the block above would not stop.
    }
    for name, value in overrides.items():
        monkeypatch.setattr(constants, name, value, raising=False)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    variables = {"HF_HUB_DISABLE_XET": "1", "HF_TOKEN": "mock", "NO_PROXY": "127.0.0.1", "TRUST_REMOTE_CODE": "True"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server.repositories
    server.shutdown()
    server.server_close()
    thread.join()
    assert not blocked_addresses


@pytest.mark.parametrize(
    ("algo", "env_id", "normalize"),
    [("reinforce", "tests.envs:Masked-v0", False), ("reinforce_baseline", "Short-v0", True)],
)
def test_pushed_run_is_loaded_and_enjoyed_by_the_model_cards_commands(algo, env_id, normalize, repositories, capsys):
    flags = f"--algo {algo} --env {env_id}"
    env_name = env_id.rpartition(":")[2]
    run_command(f"train {flags} -n 10 -params n_steps:10 normalize:{normalize}")
    run_command(f"push_to_hub {flags} -orga team --no-render")
    files = repositories[f"team/{algo}-{env_name}"]
    assert ("vec_normalize.pkl" in files) == normalize
    card = files["README.md"].decode()
    assert f"**{zoo.ALGORITHMS[algo].__name__}**" in card
    assert "mean_reward" in card
    assert "rl_zoo3." not in card
    load_command, enjoy_command = re.findall("^sb3-pg .*", card, re.MULTILINE)[:2]
    run_suggested_command(load_command)
    capsys.readouterr()
    run_suggested_command(enjoy_command, "--no-render -n 5")
    output = capsys.readouterr().out
    assert f"{env_name}_2" in output
    assert "Mean reward" in output
    assert get_weights(load_model(algo, env_name, 2)) == get_weights(load_model(algo, env_name))
    assert Path(f"logs/{algo}/{env_name}_2/{env_name}/vecnormalize.pkl").exists() == normalize


def test_statistics_of_an_earlier_upload_are_not_applied(repositories):
    flags = "--algo a2c_td --env Short-v0"
    for normalize in (True, False):
        run_command(f"train {flags} -n 2 -params normalize:{normalize}")
        run_command(f"push_to_hub {flags} -orga team --no-render")
    assert "vec_normalize.pkl" in repositories["team/a2c_td-Short-v0"]
    run_command(f"load_from_hub {flags} -orga team")
    assert zoo.runs.find_statistics(Path("logs/a2c_td/Short-v0_3/Short-v0.zip"), "Short-v0") is None


def test_hub_errors_are_usage_errors(monkeypatch):
    command = "load_from_hub --algo a2c_td --env Short-v0 -orga team"
    with pytest.raises(SystemExit, match=r"(?s)Hub failed.*team/a2c_td-Short-v0"):
        run_command(command)
    monkeypatch.delenv("TRUST_REMOTE_CODE")
    with pytest.raises(SystemExit, match="TRUST_REMOTE_CODE"):
        run_command(command)
