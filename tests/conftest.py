import gc
import json
import os
import tarfile
from pathlib import Path

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"

from tests import tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


def pytest_collection_finish():
    gc.freeze()  # every run collects garbage several times, and the libraries' objects would be most of that work


@pytest.fixture(scope="module", autouse=True)
def reports_only_where_asked(request):
    """A page takes longer than most of these runs."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("reports"):
            patch.setattr("dsprune.pipeline._report", lambda run: None)
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small Llama that has learnt `tiny.sentences`, so that some of its units matter more than others."""
    tokenizer, model = tiny.tokenizer(tiny.CHAT_TEMPLATE), tiny.model(initializer_range=0.02)
    ids = torch.tensor(tokenizer("</s>".join(tiny.sentences(1000, seed=1))).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(200):
        batch = ids[torch.randint(len(ids) - 64, (8, 1)) + torch.arange(64)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return tiny.save(model, tmp_path_factory.mktemp("models") / "trained", tokenizer)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": each}) + "\n" for each in tiny.sentences(600)))
    return path


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Responses of very unequal lengths."""
    path = tmp_path_factory.mktemp("data") / "chats.jsonl"
    answers = [each[: 2 + 17 * number % 70] for number, each in enumerate(tiny.sentences(300))]
    turns = [
        [{"role": "user", "content": f"Q{number}"}, {"role": "assistant", "content": answer}]
        for number, answer in enumerate(answers)
    ]
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return path


@pytest.fixture
def released(tmp_path):
    """What tools/release_fixtures.py wrote with release 0.1.0, in another folder than it was written in."""
    with tarfile.open(Path(__file__).with_name("releases") / "0.1.0.tar.xz") as tar:
        tar.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"
