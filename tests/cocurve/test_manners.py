"""What CoCurve shows while it works, and how it treats a shared disk."""

import os
import stat
from pathlib import Path

import psutil
import pytest

import dsprune
from dsprune.cocurve import backward
from dsprune.console import Meter

JOB = {"seq_len": 64, "dtype": "float32", "own_text": 0, "train.validation_tokens": 256}
JOB |= {"sparsity": 0.3, "cocurve.curvature_tokens": 512, "cocurve.refit_tokens": 1024}
PUBLISHED = {"cocurve.protocol": "published", "published.protected_layers": 0, "published.ffn_groups": 4}
PUBLISHED |= {"published.selection_tokens": 128, "published.layer_cap": 3, "milestones": [0.2]}


@pytest.mark.parametrize(
    "options",
    [
        {"own_text": 0.5, "train.own_text_tokens": 512},
        {"shape": "uniform"},
        {"layers": 2, "hidden_size": 36, "sparsity": 0.55, "cocurve.step": 0.3},
        PUBLISHED | {"published.repair": "obs"},
        PUBLISHED | {"published.route": "backward", "published.interaction": 0.5},
    ],
    ids=["rounds", "uniform", "depth and width", "ablation", "backward"],
)
def test_each_stage_moves_by_sublayer_and_ends_with_nothing_left(trained, text, tmp_path, monkeypatch, options):
    advance, seen = Meter.advance, {}

    def watching(meter, cost, note="", kind=""):
        advance(meter, cost, note, kind)
        seen.setdefault(meter._name, []).append((meter._share(), meter.seconds_left(), note))

    monkeypatch.setattr(Meter, "advance", watching)
    dsprune.prune(trained, data=text, out=tmp_path, **JOB | options)
    assert seen.keys() >= {"CoCurve", "scoring", *["writing own text"] * ("own_text" in options)}
    for name in seen.keys() & {"CoCurve", "scoring", "writing own text"}:
        shares, seconds, notes = zip(*seen[name], strict=True)
        assert list(shares) == sorted(shares)
        assert shares[-2] < 0.9999 < shares[-1]
        assert seconds[-1] == pytest.approx(0, abs=1e-6)
        assert name == "writing own text" or {note[-12:] for note in notes} > {f"sublayer {n}/6" for n in range(1, 7)}


def test_nothing_is_deleted_while_it_is_open_and_all_follows_the_umask(trained, text, tmp_path, monkeypatch):
    """NFS would keep such a file as .nfsXXXX, and its folder could not be removed."""
    unlink, modes, still_open = os.unlink, {}, []

    def as_on_nfs(name, *, dir_fd=None):
        path = Path(name) if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}").resolve() / name
        if path.is_relative_to(tmp_path) and path.exists():
            modes[path] = stat.S_IMODE(path.stat().st_mode)
            held = Path("/proc/self/maps").read_text().split() + [each.path for each in psutil.Process().open_files()]
            still_open.extend({str(path)}.intersection(held))
        unlink(name, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", as_on_nfs)
    monkeypatch.setattr(backward, "spare_bytes", lambda device: 0)
    training = {"method": "cocurve+digs", "sparsity": 0.5, "tokens": 20 * 64, "batch_tokens": 64, "checkpoint_every": 2}
    training |= {"own_text": 0.5, "train.own_text_tokens": 512, "runtime.keep_checkpoints": 1}
    umask = os.umask(0o002)
    try:
        dsprune.prune(trained, data=text, out=tmp_path / "run", **JOB | training)
    finally:
        os.umask(umask)
    assert {".activations-0", "round-1", ".step-000000002.partial"} <= {path.parent.name for path in modes}
    assert still_open == [str(tmp_path / "run/.data.lock")]  # deleted while held, or another could take it, and closed
    modes |= {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()}
    assert {path: oct(mode) for path, mode in modes.items() if mode != 0o664} == {}
