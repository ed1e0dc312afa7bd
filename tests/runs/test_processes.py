"""What only shows from outside a process: exit codes, sockets, signals and installation."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import psutil

from tests import launch


def prune(trained, text, out, *more):
    words = ["prune", trained, "--sparsity", 0.4, "--seq-len", 64, "--batch-tokens", 256, "--data", text, "--out", out]
    return [*map(str, words), "--method", "digs", "--tokens", "40k", *more]


def test_every_rank_fails_and_one_speaks(trained, text, tmp_path):
    shared = launch.ON_CPU | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(launch.free_port())}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "dsprune", *prune(trained, text, tmp_path / "run", "--field", "body")],
            env=shared | {"RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    said = "".join(rank.communicate(timeout=120)[1] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert said.count("dsprune: ") == 1
    assert "body" in said
    assert "Traceback" not in said
    assert not (tmp_path / "run").exists()


def test_two_ranks_listen_on_loopback_save_on_sigterm_and_resume_as_one(trained, text, tmp_path):
    words = prune(trained, text, tmp_path / "run", "--checkpoint-every", "3")
    environment = launch.ON_CPU | {"GPUS": "2", "MASTER_PORT": str(launch.free_port())}
    environment |= {"PATH": f"{launch.BIN}:{os.environ['PATH']}"}
    with (tmp_path / "log").open("w") as log:
        job = psutil.Popen([launch.ROOT / "launchers/local.sh", *words], env=environment, stdout=log, stderr=log)
    while not any((tmp_path / "run").glob("checkpoints/step-*")):
        assert job.poll() is None, (tmp_path / "log").read_text()
        time.sleep(0.1)
    family = job.children(recursive=True)
    listening = {c.laddr.ip for process in family for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    next(process for process in family if "--local_rank=1" in process.cmdline()).send_signal(signal.SIGTERM)
    assert job.wait(120)
    assert listening == {"127.0.0.1"}
    stopped_at = int((tmp_path / "log").read_text().split("Stopped and saved at step ")[1].split(".")[0])
    launch.run(launch.BIN / "dsprune", *words[:-2], "--checkpoint-every", "1h")
    assert json.loads((tmp_path / "run/summary.json").read_text())["resumed_from_step"] == stopped_at


def test_the_wheel_runs_outside_the_checkout(trained, text, tmp_path):
    launch.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = "import dsprune.cli; dsprune.cli.main(); print(dsprune.__file__)"
    words = prune(trained, text, "run", "--tokens", "6k")
    done = launch.run(sys.executable, "-c", script, *words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"})
    assert str(tmp_path / "site") in done.stdout
    assert (tmp_path / "run/model/modeling_sliced.py").exists()


def test_help_and_mistakes_import_no_torch():
    script = "import sys; sys.modules['torch'] = None; import dsprune.cli; dsprune.cli.main()"
    assert "--sparsity" in launch.run(sys.executable, "-c", script, "prune", "--help").stdout
    mistake = launch.run(sys.executable, "-c", script, "prune", "model", "--out", "run", check=False)
    assert "Give --sparsity" in mistake.stderr


def test_a_late_communication_thread_does_not_abort_the_exit():
    done = launch.run(*launch.launcher(2), "--module", "tests.runs.late_worker", env=launch.ON_CPU, check=False)
    assert done.returncode == 0, done.stderr
