import errno
import gzip
import os
import threading

import fsspec
import pytest
from fsspec.registry import known_implementations
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from dsprune.data import Imaging, absolute, check_sources, gallery, index, indexing, pack, storage
from dsprune.errors import UserError
from tests import tiny, tiny_vision
from tests.data.helpers import TEXT, chats, corpus, epoch, in_every_layout, npy, texts, use, write

LINES = tiny.sentences(200)
LAYOUTS = in_every_layout(LINES)


class Store:
    """moto's S3 on loopback, which counts the bytes that it serves and can fail reads."""

    def __init__(self):
        self.s3, self.served, self.failures = DomainDispatcherApplication(create_backend_app), 0, 0

    def __call__(self, request, respond):
        if "HTTP_RANGE" in request and self.failures:
            self.failures -= 1
            respond("409 Conflict", [("Content-Length", "0")])  # which s3fs does not retry by itself
            return []
        content = b"".join(self.s3(request, respond))
        self.served += len(content)
        return [content]

    def put(self, folder, files):
        for name, content in files.items():
            storage.filesystem("s3://").pipe_file(f"data/{folder}/{name}", content)
        return f"s3://data/{folder}"


@pytest.fixture(scope="module")
def store():
    server = make_server("127.0.0.1", 0, Store(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        options = {"endpoint_url": f"http://127.0.0.1:{server.port}", "key": "dummy", "secret": "dummy"}
        patch.setitem(fsspec.config.conf, "s3", options | {"client_kwargs": {"region_name": "us-east-1"}})
        patch.setattr(storage, "PAUSES", (0, 0, 0))
        storage.filesystem("s3://").call_s3("create_bucket", Bucket="data")
        yield server.app
    storage._filesystem.cache_clear()
    server.shutdown()


@pytest.mark.parametrize("layout", ["megatron", "parquet ids", "tar ids"])
def test_files_in_a_store_give_the_rows_of_local_ones(tmp_path, store, layout):
    remote = use(store.put(layout, LAYOUTS[layout]), run=tmp_path / "run")
    local = corpus(tmp_path, LAYOUTS[layout])
    assert (remote.fingerprint, epoch(remote, 1000)) == (local.fingerprint, epoch(local, 1000))


def test_braces_and_globs_over_raw_files(tmp_path, store):
    files = {"0.jsonl.gz": gzip.compress(texts(LINES[:99])), "1.jsonl.gz": gzip.compress(texts(LINES[99:]))}
    files["z.npy"] = npy(TEXT.encode("Some ids."))
    folder = store.put("raw", files)
    remote = use(f"{folder}/{{0..1}}.jsonl.gz", f"{folder}/*.npy", run=tmp_path / "run")
    assert remote.fingerprint == corpus(tmp_path, files).fingerprint
    for source, message in (f"{folder}/{{0..2}}.jsonl.gz", "2.jsonl.gz: no such file"), (f"{folder}/*.tar", "no file"):
        with pytest.raises(UserError, match=message):
            check_sources([source])


def test_a_packed_folder_is_read_by_ranges_and_retried(tmp_path, store):
    raw = texts(tiny.sentences(3000)) + chats([("a", "b"), ("c", "d")])
    pack(write(tmp_path, {"a.jsonl": raw}), tiny.tokenizer(tiny.CHAT_TEMPLATE), tmp_path / "packed")
    files = {path.name: path.read_bytes() for path in (tmp_path / "packed").glob("*.*")}
    stream = use(store.put("packed", files), run=tmp_path / "run").stream(64, 0)
    expected = use(tmp_path / "packed", run=tmp_path / "local").stream(64, 0).read(range(10**9, 10**9 + 4)).input_ids
    store.served, store.failures = 0, 3
    assert stream.read(range(10**9, 10**9 + 4)).input_ids.equal(expected)
    assert not store.failures
    assert store.served < len(files["train-text-00000.tar"]) / 8
    store.failures = 4
    with pytest.raises(UserError, match="cannot read s3://data/packed/train-text-00000"):
        stream.read([0])
    store.put("packed", {"train-text-00000.tar": b"short"})
    with pytest.raises(UserError, match=r"s3://data/packed/train-text-00000\.tar"):
        stream.read([0])
    with pytest.raises(UserError, match=r"train-text-00000\.tar is cut off"):
        use("s3://data/packed", run=tmp_path / "run")


def test_workers_index_a_store_and_the_index_can_live_there(tmp_path, store, monkeypatch):
    monkeypatch.setattr(indexing, "MIN_PARALLEL_BYTES", 0)
    files = {"0.tar": LAYOUTS["tar text"]["a.tar"], "1.parquet": LAYOUTS["parquet text"]["a.parquet"]}
    index([store.put("text", files)], TEXT, tmp_path / "remote", workers=2)
    index(write(tmp_path, files), TEXT, tmp_path / "local", workers=1)
    storage.filesystem("s3://").put(str(tmp_path / "remote"), "data/index", recursive=True)
    remote, local = use("s3://data/index", run=tmp_path / "a"), use(tmp_path / "local", run=tmp_path / "b")
    assert epoch(remote, 3000) == epoch(local, 3000)


def test_a_failing_disk_is_retried(tmp_path, monkeypatch):
    data, pread, errors = corpus(tmp_path, {"a.jsonl": texts(LINES)}), os.pread, [errno.EIO, errno.ESTALE]
    expected = epoch(data)

    def failing(*arguments):
        if errors:
            raise OSError(errors.pop(), "for now")
        return pread(*arguments)

    monkeypatch.setattr(storage, "PAUSES", (0, 0))
    monkeypatch.setattr(os, "pread", failing)
    assert (epoch(data), errors) == (expected, [])


@pytest.mark.parametrize(
    "url", ["none://key:SECRET@b/a.tar", "none://key:SEC/RET@b/a", "none://SECRET@b/a", "none://b/a.tar?sig=SECRET"]
)
def test_credentials_are_refused_and_not_repeated(url):
    for call in absolute, lambda source: check_sources([source]):
        with pytest.raises(UserError, match="through the environment") as refusal:
            call(url)
        assert "SEC" not in str(refusal.value)


def test_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert absolute("a/{0..9}.tar") == absolute(f"file://{tmp_path}/a/{{0..9}}.tar") == f"{tmp_path}/a/{{0..9}}.tar"
    for url in "s3://b/a?.tar", "hf://datasets/a/b@main/c", "abfs://container@account/a", "https://host:80/a@b":
        assert absolute(url) == url


def test_a_missing_or_unknown_backend(monkeypatch):
    with pytest.raises(UserError, match="none:// is not a kind of URL"):
        check_sources(["none://b/a.tar"])
    monkeypatch.setitem(known_implementations, "absent", {"class": "absent_backend.Store", "err": "Install it"})
    with pytest.raises(UserError, match=r"absent:// needs a package that is not installed\. Install it"):
        check_sources(["absent://b/a.tar"])


def test_images_in_a_store_are_read_in_place_and_an_outage_is_not_a_bad_image(tmp_path, store, monkeypatch):
    imaging = Imaging.of(tiny_vision.save("idefics3", tmp_path / "model"), None, 1)
    options = {"tokenizer": tiny_vision.tokenizer("idefics3"), "imaging": imaging}
    source = tiny_vision.conversations(tmp_path / "raw", 6)
    files = {path.relative_to(source.parent): path.read_bytes() for path in source.parent.rglob("*.*")}
    url = f"{store.put('pictures', files)}/{source.name}"
    local = use(source, run=tmp_path / "local", **options).sample(128, 10**4)
    monkeypatch.setattr(gallery, "MAX_COPIED_BYTES", 0)
    remote = use(url, run=tmp_path / "remote", **options).sample(128, 10**4).decoded()
    pixels = [[it.inputs()["pixel_values"].tolist() for row in rows.pictures for it in row] for rows in (local, remote)]
    assert pixels[0] == pixels[1] != []
    fetch = storage._fetch

    def failing(location, offset, size):
        if location.endswith(".png"):
            raise ConnectionResetError
        return fetch(location, offset, size)

    monkeypatch.setattr(storage, "_fetch", failing)
    with pytest.raises(storage.Outage):
        use(url, run=tmp_path / "failing", **options)
