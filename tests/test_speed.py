"""What is timed, and how a ratio is worded. The clock counts the tokens that the model is given."""

import pytest
import torch

from dsprune.models.folder import open_model
from dsprune.report import speed
from tests import tiny
from tests.export.gguf_models import cut, opened

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen2_5_vl"])
def test_decoding_is_timed_with_the_cache_whatever_the_configs_say(family, tmp_path, monkeypatch):
    source = cut(opened(tmp_path, family, use_cache=False), empty=[(0, "attention")])
    model, given = speed.load_for_serving(source, torch.float32, CPU), []
    model.generation_config.update(num_beams=3, max_time=0.0)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: given.append(ids[0].flatten()))
    monkeypatch.setattr(speed.time, "perf_counter", lambda: sum(map(len, given)))
    monkeypatch.setattr(speed, "NEW_TOKENS", 6)
    (found,) = speed.serving_speeds([model], CPU, 1)
    assert found["prefill_tokens_per_second"] == found["decode_tokens_per_second"] == 1
    assert found["decode_range"] == [1, 1]
    text = torch.cat(given[:7])
    assert torch.equal(model(input_ids=text[None]).logits[0, -7:-1].argmax(-1), text[-6:])


def test_samples_and_tasks_are_generated_with_the_cache(tmp_path):
    source = open_model(str(tiny.save(tiny.model(use_cache=False), tmp_path)))
    model, lengths = speed.load_for_serving(source, torch.float32, CPU), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].numel()))
    model.generate(torch.arange(5, 10)[None], max_new_tokens=3, min_new_tokens=3)
    assert lengths == [5, 1, 1]


@pytest.mark.parametrize(
    ("dense", "pruned", "words"),
    [
        ([100, 50, 80], [130, 70, 108], "1.35× (1.30 to 1.40)"),  # a drift that hits both alike
        ([100, 100, 100], [174, 90, 140], "0.90× to 1.74×: the machine was too busy to tell"),
    ],
)
def test_a_ratio_is_paired_by_round_and_given_with_its_spread(dense, pruned, words):
    assert speed.speed_ratio({"decode_rounds": dense}, {"decode_rounds": pruned}, "decode") == words
