"""What vLLM asks of a folder, and, where it is installed, its engine against transformers.

vLLM's wheel has kernels for GPUs only. Its engine runs here on the CPU, with `Kernels` in their place.
`python -m tests.export.test_vllm FOLDER...` makes the same comparison for folders of your own.
"""

import argparse
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import transformers

from dsprune.export.hf import export_hf
from dsprune.export.vllm import least_shapes, tensor_parallel_sizes
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.families import FAMILIES
from dsprune.models.folder import open_model
from dsprune.units.goal import Goal
from dsprune.units.layout import Units
from dsprune.units.padding import pad_model
from dsprune.units.selector import select
from dsprune.units.slicing import slice_model
from tests import tiny, tiny_vision
from tests.every_family import SEEING

# Cache pages of sizes that do not divide each other, two fused projections of one size but unlike parts, and
# empty sublayers.
SHAPES = LayerShape(0, 0, 88), LayerShape(2, 2, 0), LayerShape(3, 9, 41), LayerShape(1, 4, 24)
SPLIT = [family for family in FAMILIES if family != "gpt2"]
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed: see docs/vllm.md")


def dense(family, folder):
    sizes = {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 3, "num_hidden_layers": 4}
    if family in SEEING:
        path = tiny_vision.save(family, folder, **sizes) / "preprocessor_config.json"
        colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}  # vLLM's own classes know no defaults
        path.write_text(json.dumps(json.loads(path.read_text()) | colours))
        return open_model(str(folder))
    if family == "qwen3":  # as published: vLLM's own class would drop the bias of o_proj
        sizes["attention_bias"] = False
    if family == "ministral":
        sizes["layer_types"] = ["sliding_attention", "full_attention"] * 2
    if family.startswith("gemma3"):  # scaled as in the 4B model and up
        sizes["layer_types"] = ["sliding_attention", "full_attention"] * 2
        sizes["rope_parameters"] = {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        }
    model, words = tiny.model(family, **sizes), tiny.tokenizer()
    if family == "gemma3":  # vLLM opens its processor even to serve text
        marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
        words = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words.backend_tokenizer, bos_token="<s>", eos_token="</s>", extra_special_tokens=marks
        )
        model.config.update({"boi_token_index": 260, "eoi_token_index": 261})
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
        transformers.Gemma3Processor(pixels, words, image_seq_length=4).save_pretrained(folder)
    return open_model(str(tiny.save(model, folder, words)))


def per_layer(model, shapes=SHAPES):
    units = Units(model.architecture)
    mask = torch.ones(units.count, dtype=torch.bool)
    for layer, shape in zip(units.split(mask), shapes, strict=True):
        groups = shape.kv_heads if layer.heads.shape[1] > 1 else shape.heads
        layer.groups[groups:] = layer.heads[groups:] = layer.channels[shape.ffn :] = False
        layer.heads[:, shape.heads // max(groups, 1) :] = False
    for index, channels in enumerate(units.vision(mask)):
        channels[20 + 4 * index :] = False
    return slice_model(model, mask)


def uniform(model):
    goal = Goal(model.architecture, 0.6, 1, 3, 64, uniform=True)
    units = goal.units(model.architecture)
    return slice_model(model, select(units, torch.rand(units.count, generator=torch.manual_seed(0)), goal))


def exported(model, folder, ranks=1):
    export_hf(pad_model(model, least_shapes(model.architecture, ranks)), folder)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: dense(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


def with_layers(models, family, *layers):
    return models[family].architecture.with_layers([LayerShape(*layer) for layer in layers])


def declared_heads(folder):
    """As vLLM reads them."""
    layers = transformers.AutoConfig.from_pretrained(folder).get_text_config().per_layer_config
    return [
        (
            getattr(layer, "num_key_value_heads", layer.num_attention_heads),
            layer.num_attention_heads,
            getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads,
        )
        for layer in layers
    ]


def actual_heads(folder):
    architecture = open_model(str(folder)).architecture
    return [(layer.kv_heads, layer.heads, architecture.head_dim) for layer in architecture.layers]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_and_the_base_model_give_vllm_each_layer(models, family, tmp_path):
    folder = exported(per_layer(models[family]), tmp_path / "model")
    assert declared_heads(folder) == actual_heads(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    assert not hasattr(transformers, config.architectures[0])  # or vLLM would use its own class of that name
    base = transformers.AutoModel.from_config(config, trust_remote_code=True)
    assert config.get_text_config().is_heterogeneous
    assert base.is_backend_compatible()
    shapes = {f"{base.base_model_prefix}.{name}": each.shape for name, each in base.named_parameters()}
    stored = open_model(str(folder)).architecture.stock_shapes
    assert shapes == {name: shape for name, shape in stored.items() if name != "lm_head.weight"}


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl"])
def test_saving_from_transformers_keeps_the_heads(models, family, tmp_path):
    folder = exported(per_layer(models[family]), tmp_path / "model")
    auto = getattr(transformers, models[family].architecture.auto_class)
    auto.from_pretrained(folder, trust_remote_code=True).save_pretrained(tmp_path / "saved")
    assert declared_heads(tmp_path / "saved") == actual_heads(folder)


def test_a_folder_with_layer_shapes_alone_gains_the_heads_when_exported(models, tmp_path):
    path = exported(per_layer(models["qwen2"]), tmp_path / "old") / "config.json"
    fields = json.loads(path.read_text())
    del fields["per_layer_config"], fields["allow_global_per_layer_attribute_access"], fields["head_dim"]
    path.write_text(json.dumps(fields))
    export_hf(open_model(str(path.parent)), tmp_path / "new")
    assert declared_heads(tmp_path / "new") == actual_heads(path.parent)


@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_a_model_that_is_cut_again_keeps_no_stale_heads(models, family, tmp_path):
    once = open_model(str(exported(per_layer(models[family]), tmp_path / "model"))).architecture
    once.with_layers([LayerShape(2, 4, 8), LayerShape(3, 12, 8)]).config.save_pretrained(tmp_path / "twice")
    assert declared_heads(tmp_path / "twice") == [(2, 4, 8), (3, 12, 8)]
    tower = [8] * len(once.vision_ffn)
    assert "per_layer" not in once.with_layers([LayerShape(2, 4, 8)] * 2, vision_ffn=tower).config.to_json_string()


@pytest.mark.parametrize("widths", [(88, 88), (88, 0), (96, 104), (40, 88)])
def test_some_ffn_is_narrower_than_the_stock_class_would_build(models, widths):
    """Without the folder's code, vLLM builds that class, and silently takes a part of any tensor that is too large."""
    architecture = with_layers(models, "llama", (0, 0, widths[0]), (3, 12, widths[1]))
    assert any(0 < layer.ffn < architecture.text.intermediate_size for layer in architecture.layers)


@pytest.mark.parametrize(
    ("layer", "ranks", "least"),
    [
        ((0, 0, 0), 1, (1, 1, 0)),
        ((3, 9, 41), 1, (3, 9, 41)),
        ((0, 0, 41), 4, (1, 4, 44)),
        ((3, 9, 41), 2, (4, 12, 42)),
        ((2, 6, 8), 4, (2, 8, 8)),
        ((3, 3, 8), 8, (4, 8, 8)),
    ],
)
def test_least_shapes(models, layer, ranks, least):
    assert least_shapes(with_layers(models, "mistral", layer), ranks) == [LayerShape(*least)]


@pytest.mark.parametrize(
    ("family", "layers", "sizes"),
    [
        ("llama", [(2, 8, 64), (1, 4, 0)], [1, 2, 4]),
        ("llama", [(2, 8, 64), (1, 4, 6)], [1, 2]),
        ("llama", [(3, 6, 48), (3, 12, 48)], [1]),  # 263 tokens are padded to 320
        ("llama", [(2, 8, 64), (0, 0, 64)], [1]),
        ("idefics3", [(1, 8, 64), (1, 16, 64)], [1, 2, 4]),  # the tower has four heads
        ("gpt2", [(12, 12, 64)] * 2, [1, 2, 4]),
        ("gpt2", [(12, 12, 64), (4, 4, 64)], [1]),
    ],
)
def test_tensor_parallel_sizes(models, family, layers, sizes):
    assert tensor_parallel_sizes(with_layers(models, family, *layers)) == sizes


def test_three_ranks_need_a_vocabulary_that_divides():
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
    assert tensor_parallel_sizes(Architecture(transformers.LlamaConfig(vocab_size=49152 - 5, **sizes))) == [1, 3]


def test_gpt2_keeps_a_kv_head_for_each_head(models):
    assert least_shapes(with_layers(models, "gpt2", (1, 1, 8)), 2) == [LayerShape(2, 2, 8)]


def test_a_per_layer_phi3_compiles_to_one_graph(models, tmp_path):
    """vLLM allows no break in it."""
    folder, ids = exported(per_layer(models["phi3"]), tmp_path / "model"), torch.arange(5, 12)[None]
    model = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(ids, use_cache=False)[0], model(ids)[0])


def serve(*arguments, ranks=1):
    """Results by the folder's name, and whether its code was trusted. The engine changes its process for good."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(launcher if ranks > 1 else ()), "-m", "tests.export.test_vllm", *arguments]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True)
    results = [json.loads(line) for line in output.stdout.splitlines() if line.startswith('{"folder"')]
    return {(Path(result["folder"]).name, result["trusted"]): result for result in results}


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for family, model in models.items():
        exported(per_layer(model), root / f"{family}-per_layer")
        exported(uniform(model), root / f"{family}-uniform")
    export_hf(per_layer(models["llama"]), root / "unpadded")
    wider = pad_model(models["llama"], [LayerShape(3, 12, width) for width in (88, 90, 92, 94)])
    folders = sorted(root.iterdir())
    export_hf(wider, root / "wider")
    return serve(*folders, "--untrusted", root / "wider", root / "qwen3-per_layer", root / "gpt2-per_layer")


@pytest.fixture(scope="module")
def split(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("split")
    return serve(*(exported(per_layer(models[family]), root / family, 2) for family in SPLIT), ranks=2)


def assert_matches(result):
    assert "error" not in result, result["error"]
    assert result["same_tokens"]
    assert result["logprob_error"] < 1e-4


@needs_vllm
@pytest.mark.parametrize("shape", ["uniform", "per_layer"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_generates_what_transformers_does(served, family, shape):
    assert_matches(served[f"{family}-{shape}", True])


@needs_vllm
@pytest.mark.parametrize("family", SPLIT)
def test_the_engine_splits_per_layer_models(split, family):
    assert_matches(split[family, True])


@needs_vllm
def test_the_engine_refuses_what_it_would_get_wrong(served):
    assert "Layer 0 does not dispatch" in served["unpadded", True]["error"]
    for name in "wider", "qwen3-per_layer", "gpt2-per_layer":
        assert "error" in served[name, False]


class Kernels:
    """Plain torch for those of `vllm._cpu_ops` that greedy decoding calls."""

    def gather_block_table_cpu(table, out, requests, counts, rows):
        for row, request in enumerate(requests):
            out[row, : counts[request]] = table[request, : counts[request]]

    def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, padding):
        slots[:] = padding
        for request, span in spans(requests, starts):
            slots[span] = table[request, positions[span] // block_size] * block_size + positions[span] % block_size

    def prepare_prefill_inputs_cpu(ids, lookahead, requests, starts, history, prompt_lengths, done):
        for request, span in spans(requests, starts):
            if done[request] < prompt_lengths[request]:
                ids[span] = history[request, done[request] :][: len(span)].to(ids)

    def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
        lengths[:] = 0
        for row, (request, span) in enumerate(spans(requests, starts)):
            positions[span], lengths[row] = done[request] + torch.arange(len(span)), done[request] + len(span)

    def prepare_mrope_positions_cpu(positions, of_prompts, shifts, requests, starts, prompt_lengths, done):
        for request, span in spans(requests, starts):
            own = done[request] + torch.arange(len(span))
            in_prompt = done[request] < prompt_lengths[request]
            found = of_prompts[3 * request : 3 * request + 3, own] if in_prompt else own + shifts[request]
            positions[:, span] = found.to(positions)

    def combine_sampled_and_draft_tokens_cpu(ids, requests, sampled, starts, lengths, prompt_lengths, *_):
        for row, (request, span) in enumerate(spans(requests, starts)):
            if lengths[row] > prompt_lengths[request]:
                ids[span[-1]] = sampled[request].item()
        return starts[1 : len(requests) + 1].long() - 1

    def gumbel_sample_cpu(logits, *_):
        return logits.argmax(-1)

    def post_update_cpu(requests, done, last, bins, sampled, counts, rejected, starts, history, totals):
        for row, (request, span) in enumerate(spans(requests, starts)):
            done[request] += len(span)
            if counts[row]:
                last[request] = history[request, totals[request]] = sampled[row, 0]
                totals[request] += 1

    def cpu_attn_get_scheduler_metadata(num_heads, num_kv_heads, **_):
        return num_heads, num_kv_heads

    def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
        blocks, places = slots // keys.shape[2], slots % keys.shape[2]
        keys[blocks, :, places], values[blocks, :, places] = key, value

    def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, scale, sliding_window, softcap, **batch):
        assert batch["scheduler_metadata"] == (query.shape[1], key_cache.shape[1])
        for row, span in spans(torch.arange(len(batch["seq_lens"])), batch["query_start_loc"]):
            seen, size = torch.arange(batch["seq_lens"][row]), key_cache.shape[2]
            keys, values = (
                cache[batch["block_table"][row, seen // size], :, seen % size].repeat_interleave(
                    query.shape[1] // cache.shape[1], dim=1
                )
                for cache in (key_cache, value_cache)
            )
            scores = scale * torch.einsum("qhd,khd->hqk", query[span], keys)
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            back = seen[-len(span) :, None] - seen
            hidden = (back < 0) | ((back >= sliding_window) & (sliding_window > 0))
            output[span] = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values)


def spans(requests, starts):
    """Each request's number, and the places of its tokens in the batch."""
    places = itertools.starmap(torch.arange, itertools.pairwise(starts.tolist()))
    return zip(requests.tolist(), places, strict=False)


def import_vllm_for_cpu():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
    from vllm.platforms import CpuArchEnum, Platform

    Platform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)  # on x86 it needs Triton
    import vllm
    from vllm import _cpu_ops
    from vllm.model_executor.models import registry
    from vllm.v1.engine import core

    if "RANK" in os.environ:  # the launcher's process group cannot be made a second time
        core.cleanup_dist_env_and_memory = lambda: None
    registry._run_in_subprocess = lambda inspect: inspect()  # saves importing vLLM anew for each family
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.gelu_new = None  # looked up, and never called
    for name, kernel in vars(Kernels).items():
        if not name.startswith("_"):
            setattr(_cpu_ops, name, kernel)
    return vllm


@torch.no_grad()
def compare(vllm, folder, ranks, trust, new_tokens):
    """Prompts of unequal lengths are batched, and the longer are read in several steps."""
    config = json.loads((folder / "config.json").read_text())
    sees = config["model_type"] in SEEING
    engine = vllm.LLM(
        str(folder),
        trust_remote_code=trust,
        tensor_parallel_size=ranks,
        distributed_executor_backend="external_launcher" if ranks > 1 else "uni",
        dtype="float32",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        kv_cache_memory_bytes=2**27,
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=256 if "vision_config" in config else 64,
        language_model_only=not sees,
        seed=0,
    )
    try:
        words = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        text = words(" ".join(tiny.sentences(30))).input_ids
        prompts = [{"prompt_token_ids": text[:length]} for length in (5, 40, 150)]
        inputs = [{"input_ids": torch.tensor([prompt["prompt_token_ids"]])} for prompt in prompts]
        if sees:
            processor, image = transformers.AutoProcessor.from_pretrained(folder), tiny_vision.drawing(0, (32, 32))[0]
            messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
            question = processor.apply_chat_template(messages, add_generation_prompt=True)
            options = {} if config["model_type"] == "qwen2_5_vl" else {"do_image_splitting": False}
            prompts.append({"prompt": question, "multi_modal_data": {"image": image}, "mm_processor_kwargs": options})
            inputs.append(processor(text=question, images=[image], return_tensors="pt", **options))
        greedy = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=5)
        replies = [each.outputs[0] for each in engine.generate(prompts, greedy, use_tqdm=False)]
        backend = engine.llm_engine.model_config._model_info.architecture
    finally:
        engine.llm_engine.engine_core.shutdown()
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32, attn_implementation="eager")
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=new_tokens, eos_token_id=[], pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    same, errors = True, []
    for given, reply in zip(inputs, replies, strict=True):
        expected = model.generate(**given)
        same &= expected.sequences[0, -new_tokens:].tolist() == list(reply.token_ids)
        for logits, best in zip(expected.logits, reply.logprobs, strict=True):
            errors += [logits[0].log_softmax(-1)[token] - found.logprob for token, found in best.items()]
    return {"class": backend, "same_tokens": same, "logprob_error": torch.stack(errors).abs().max().item()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--untrusted", nargs="*", type=Path, default=[], help="to serve without their code")
    parser.add_argument("--new-tokens", type=int, default=8)
    arguments, vllm = parser.parse_args(), import_vllm_for_cpu()
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    for trust, folders in (True, arguments.folders), (False, arguments.untrusted):
        for folder in folders:
            try:
                result = compare(vllm, folder, ranks, trust, arguments.new_tokens)
            except Exception as error:
                traceback.print_exc()
                result = {"error": repr(error)}
            if os.environ.get("RANK", "0") == "0":
                print(json.dumps({"folder": str(folder), "trusted": trust} | result), flush=True)


if __name__ == "__main__":
    main()
