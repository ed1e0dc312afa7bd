import hashlib
import io
import json
import socket
import sys
import threading
from posixpath import dirname

import datasets
import huggingface_hub
import pytest
from flask import Flask, abort, request, send_file
from werkzeug.serving import make_server

from dsprune.data import Imaging, absolute, check_sources, preparing, spreading, storage
from dsprune.data.sources import find
from dsprune.errors import UserError
from tests import tiny, tiny_vision
from tests.data.helpers import corpus, documents, jsonl, notes, parquet, texts, turns, use

LINES = [f"{number}: {line}" for number, line in enumerate(tiny.sentences(160))]
TRAIN, VALIDATION, TEST = LINES[:100], LINES[100:130], LINES[130:]
SPLITS = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
HUGE = [f"{number:05} {'word ' * 200}" for number in range(8000)]


def card(*configs):
    listed = [{"config_name": name, "data_files": [{"split": "train", "path": f"{name}/*"}]} for name in configs]
    return f"---\nconfigs: {json.dumps(listed)}\n---\n".encode()


class Hub(Flask):
    """As much of the Hub's interface as reading a data set takes. It counts the bytes that it serves of each file."""

    def __init__(self):
        super().__init__(__name__)
        self.served, self.commit = {}, "a" * 40
        self.sets = {
            "splits": {f"data/{split}-00000-of-00001.parquet": parquet(text=it) for split, it in SPLITS.items()},
            "configs": {"README.md": card("en", "fr"), "en/a.jsonl": texts(TRAIN), "fr/a.jsonl": texts(TEST)},
            "huge": {f"{part}.parquet": parquet(20, text=HUGE[part * 2000 :][:2000]) for part in range(4)},
            "script": {"script.py": b"raise SystemExit('it ran')", "a.jsonl": texts(TRAIN)},
        }
        for rule, view in {
            "/api/datasets/owner/<name>": self.about,
            "/api/datasets/owner/<name>/revision/<revision>": self.about,
            "/api/datasets/owner/<name>/tree/<revision>": self.tree,
            "/api/datasets/owner/<name>/tree/<revision>/<path:folder>": self.tree,
            "/api/datasets/owner/<name>/paths-info/<revision>": self.paths,
            "/datasets/owner/<name>/resolve/<revision>/<path:path>": self.file,
        }.items():
            self.add_url_rule(rule, view_func=view, methods=["GET", "POST"])

    def absent(self, code):
        abort(self.response_class(status=404, headers={"X-Error-Code": code, "X-Repo-Commit": self.commit}))

    def entries(self, name):
        files = self.sets.get(name) or self.absent("RepoNotFound")
        found = {dirname(path): {"type": "directory", "oid": "0"} for path in files if "/" in path}
        found |= {
            path: {"type": "file", "size": len(it), "oid": hashlib.sha1(it).hexdigest()} for path, it in files.items()
        }
        return [entry | {"path": path} for path, entry in found.items()]

    def about(self, name, revision=None):
        return {
            "id": f"owner/{name}",
            "sha": self.commit,
            "siblings": [{"rfilename": it["path"]} for it in self.entries(name)],
        }

    def tree(self, name, revision, folder=""):
        is_deep = request.args.get("recursive", "").lower() == "true"
        below = [it for it in self.entries(name) if it["path"].startswith(f"{folder}/" if folder else "")]
        return [it for it in below if is_deep or dirname(it["path"]) == folder] or self.absent("EntryNotFound")

    def paths(self, name, revision):
        return [entry for entry in self.entries(name) if entry["path"] in request.form.getlist("paths")]

    def file(self, name, revision, path):
        content = self.sets[name].get(path) or self.absent("EntryNotFound")
        response = send_file(io.BytesIO(content), "application/octet-stream", etag=hashlib.sha1(content).hexdigest())
        response.headers["X-Repo-Commit"] = self.commit
        self.served[path] = self.served.get(path, 0) + response.content_length * (request.method == "GET")
        return response


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    server = make_server("127.0.0.1", 0, Hub(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url, cache, look_up = f"http://127.0.0.1:{server.port}", tmp_path_factory.mktemp("cache"), socket.getaddrinfo

    def only_the_server(host, port, *arguments, **options):
        assert (host, port) == ("127.0.0.1", server.port)
        return look_up(host, port, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_the_server)
        patch.setenv("no_proxy", "127.0.0.1")
        # Both libraries read HF_ENDPOINT and the like when they are imported.
        ours = {"ENDPOINT": url, "HF_ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
        ours |= {"HF_HUB_CACHE": str(cache), "HF_DATASETS_CACHE": cache, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for module in huggingface_hub.constants, datasets.config:
            for name, value in vars(module).copy().items():
                if name in ours or (name.isupper() and str(value).startswith("https://huggingface.co/")):
                    patch.setattr(module, name, ours.get(name, str(value).replace("https://huggingface.co", url)))
        huggingface_hub.close_session()
        yield server.app
    storage._filesystem.cache_clear()
    huggingface_hub.close_session()
    server.shutdown()


def everything(data):
    return sorted(documents(data, "train") + documents(data, "held-out"))


def test_a_name_on_the_hub_has_its_splits_and_a_run_keeps_its_revision(tmp_path, hub, monkeypatch):
    data = use("owner/splits", run=tmp_path / "run")
    assert (documents(data, "train"), documents(data, "held-out")) == (TRAIN, VALIDATION)
    assert not [path for path in hub.served if "test" in path]
    assert everything(use("owner/splits:test", run=tmp_path / "test")) == sorted(TEST)
    monkeypatch.setitem(hub.sets, "splits", {"train.jsonl": texts(TEST)})
    monkeypatch.setattr(hub, "commit", "b" * 40)
    assert use("owner/splits", run=tmp_path / "run", begun=True).fingerprint == data.fingerprint
    assert everything(use("owner/splits", run=tmp_path / "run")) == sorted(TEST)


def test_a_config_is_chosen(tmp_path, hub):
    assert everything(use("owner/configs:fr:train", run=tmp_path / "a")) == sorted(TEST)
    assert everything(use("owner/configs:en:", run=tmp_path / "b")) == sorted(TRAIN)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/configs", "several configs: en, fr"),
        ("owner/configs:de:train", "'de' not found"),
        ("owner/configs:en:dev", "no split 'dev'. The splits are train"),
        ("owner/absent", "owner/absent: no such file or folder, and no data set"),
        ("owner/script", "scripts are no longer supported"),
    ],
)
def test_what_cannot_be_read_from_the_hub(hub, source, message):
    with pytest.raises(UserError, match=message):
        check_sources([source])


def test_a_small_budget_downloads_little_of_a_huge_data_set(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(preparing, "MIN_TOKENS_READ", 0)
    monkeypatch.setattr(spreading, "REMOTE_PLACES", 16)
    monkeypatch.setattr(spreading, "FEWEST_PLACES", 16)
    monkeypatch.setattr(spreading, "CHEAP_REMOTE_BYTES", 2**16)
    monkeypatch.setattr("dsprune.data.stamps.WHOLE_REMOTE_BYTES", 0)
    hub.served.clear()
    data = use("owner/huge", run=tmp_path / "run", tokens=2000)
    assert {int(document[:5]) // 1000 for document in everything(data)} == set(range(8))
    assert sum(hub.served.values()) < sum(map(len, hub.sets["huge"].values())) / 5


def test_offline_what_the_library_has_cached_is_read(tmp_path, hub, monkeypatch):
    datasets.load_dataset("owner/configs", "en", revision=hub.commit)
    for module in huggingface_hub.constants, datasets.config:
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
    assert everything(use("owner/configs:en:train", run=tmp_path / "run")) == sorted(TRAIN)
    with pytest.raises(UserError, match="owner/absent: no such file or folder"):
        check_sources(["owner/absent"])


def test_a_mistyped_path_is_not_taken_for_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "data").mkdir()
    assert absolute("owner/name:config:split") == "owner/name:config:split"
    for path in "data/corpsu", "dta/a.jsonl", "corpsu", "a/b/c":
        assert absolute(path) == str(tmp_path / path)
        with pytest.raises(UserError, match=f"{path}: no such file or folder$"):
            check_sources([path])


def test_a_saved_data_set_is_its_records(tmp_path, monkeypatch):
    records = [{"id": at, "messages": turns(line[:9], line[9:])} for at, line in enumerate(LINES)]
    datasets.Dataset.from_list(records).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda record: {"id": 0})  # leaves a file beside the others
    assert (
        use(tmp_path / "saved", run=tmp_path / "run").fingerprint
        == corpus(tmp_path, {"a.jsonl": jsonl(records)}).fingerprint
    )
    monkeypatch.setitem(sys.modules, "datasets", None)
    shard = next((tmp_path / "saved").glob("data-*"))
    shard.write_bytes(shard.read_bytes()[:-500])
    with pytest.raises(UserError, match=f"{shard.name}: the file is cut off"):
        use(tmp_path / "saved", run=tmp_path / "run")
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name}: no such file"):
        check_sources([str(tmp_path / "saved")])


def test_a_name_on_the_hub_needs_the_library(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"`tools/setup\.sh datasets` or `pip install datasets`"):
        check_sources(["owner/splits"])


def test_an_arrow_file_in_a_store_is_sampled_in_one_pass(tmp_path, monkeypatch):
    datasets.Dataset.from_dict({"text": HUGE}).save_to_disk(tmp_path)
    files, fetch, fetched = find([str(tmp_path)]).files, storage._fetch, []
    monkeypatch.setattr(storage, "_fetch", lambda *where: fetched.append(where[2]) or fetch(*where))
    sample = list(spreading.Spreader(files, None, 8000, None).in_one_pass(files[0], 8000))
    assert {int(document.text[:5]) // 1000 for document in sample} == set(range(8))
    assert sum(fetched) <= files[0].size


def test_a_saved_dictionary_has_its_splits_and_a_large_one_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "MIN_TOKENS_READ", 0)
    splits = {split: datasets.Dataset.from_dict({"text": it}) for split, it in (SPLITS | {"train": HUGE}).items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    data = use(tmp_path / "saved", run=tmp_path / "run", tokens=2000)
    assert documents(data, "held-out") == VALIDATION
    assert {int(document[:5]) // 1000 for document in documents(data, "train")} == set(range(8))
    assert "the test split" in notes(data)


def test_images_in_a_saved_data_set(tmp_path):
    imaging = Imaging.of(tiny_vision.save("idefics3", tmp_path / "model"), None, 0)
    options = {"tokenizer": tiny_vision.tokenizer("idefics3"), "imaging": imaging}
    records = [{"image": str(tmp_path / f"{at}.png"), "text": f"Picture {at}"} for at in range(4)]
    for at, record in enumerate(records):
        tiny_vision.drawing(at)[0].save(record["image"])
    (tmp_path / "a.jsonl").write_bytes(jsonl(records))
    expected = use(tmp_path / "a.jsonl", run=tmp_path / "a", **options)
    datasets.Dataset.from_list(records).cast_column("image", datasets.Image()).save_to_disk(tmp_path / "saved")
    for path in tmp_path.glob("*.png"):
        path.unlink()
    assert expected.has_images
    assert use(tmp_path / "saved", run=tmp_path / "b", **options).fingerprint == expected.fingerprint
