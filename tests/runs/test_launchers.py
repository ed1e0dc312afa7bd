"""The scripts in launchers/: real jobs through each, and their decisions against stand-ins."""

import json
import os
import shutil
import signal
import time

import psutil
import pytest
from deepspeed.launcher.runner import fetch_hostfile
from transformers import AutoModelForCausalLM

from tests import launch
from tests.launch import wait_until

LOCAL, HOSTFILE, SLURM = (launch.ROOT / "launchers" / f"{name}.sh" for name in ("local", "hostfile", "slurm"))
AWKWARD = ["two words", "shard-{00..03}.jsonl", "$HOME;*", "it's 5%n", ""]

# In place of dsprune: notes its arguments, waits for a signal, and takes a while to save.
RANK = """
import json, os, pathlib, signal, sys, time
rank, stops = os.environ["RANK"], {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, stops)
words = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]
pathlib.Path(f"words-{rank}").write_text(json.dumps(words))
pathlib.Path(f"started-{rank}").touch()
received = signal.sigwait(stops)
time.sleep(0.3)
pathlib.Path(f"saved-{rank}").write_text(received.name)
sys.exit(75)
"""
# DeepSpeed's two layers of processes, without the seconds that each spends on imports.
DEEPSPEED = """
while [[ $1 != --module ]]; do shift; done
(RANK=${NODE_RANK:-0} python -m "${@:2}"; exit $?)
exit $?
"""
# Like sshd, it starts a shell at home with a bare environment.
SSH = """
[[ ${*: -2:1} != down ]] || { until [[ -e started-0 ]]; do sleep 0.05; done; exit 255; }
cd / && exec env -i PATH=/usr/bin:/bin "${@: -1}"
"""
SRUN = """
printf '%s\\n' "$@" >srun-words
while [[ $1 == --* ]]; do shift; done
SLURM_PROCID=5 SLURM_LOCALID=1 exec "$@"
"""
SCONTROL = """
case "$1 $2" in
"show hostnames") printf 'n1\\nn2\\nn3\\n' ;;
"show node") echo "NodeName=$3 NodeAddr=$3-fast" ;;
"show job") echo "JobId=$3 $(cat job)" ;;
"requeue 7") echo >>requeues ;;
*) exit 1 ;;
esac
"""
RUNNING = "JobState=RUNNING Reason=None EndTime=12:00 PreemptTime=None"


def prune(trained, text, out, tokens):
    words = ["prune", trained, "--sparsity", 0.4, "--seq-len", 64, "--batch-tokens", 256, "--data", text, "--out", out]
    return [*map(str, words), "--method", "digs", "--tokens", tokens]


@pytest.fixture
def machine(tmp_path):
    with launch.Machine(tmp_path) as machine:
        yield machine


def test_two_nodes_prune_a_model(machine, trained, text):
    machine.write("hosts", "127.0.0.1 slots=1\nlocalhost slots=1\n")
    words, port = prune(trained, text, "the run", "6k"), str(launch.free_port())
    nodes = [machine.start(HOSTFILE, "hosts", *words, NODE_RANK=rank, MASTER_PORT=port) for rank in "01"]
    assert [node.wait(300) for node in nodes] == [0, 0], machine.read("log")
    assert machine.read("log").count("2 × cpu") == 1
    model = AutoModelForCausalLM.from_pretrained(machine.folder / "the run/model", trust_remote_code=True)
    summary = json.loads(machine.read("the run/summary.json"))
    assert model.num_parameters() == summary["parameters"] < summary["dense_parameters"]


def test_a_signal_gets_past_deepspeed_and_the_save_is_awaited(machine):
    machine.write("dsprune.py", RANK)
    job = machine.start(LOCAL, *AWKWARD, GPUS="2")
    wait_until(lambda: machine.has("started-0", "started-1"))
    # To the whole group, as a terminal does. DeepSpeed would turn it into SIGTERM and start its 30 seconds.
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(30) == 75
    assert [machine.read(f"saved-{rank}") for rank in "01"] == ["SIGINT"] * 2
    assert json.loads(machine.read("words-1")) == AWKWARD


def test_the_ranks_of_a_killed_launcher_save_and_end(machine):
    machine.write("dsprune.py", RANK)
    machine.install(deepspeed=DEEPSPEED)
    job = machine.start(LOCAL, "prune")
    wait_until(lambda: machine.has("started-0"))
    family = psutil.Process(job.pid).children(recursive=True)
    job.kill()
    job.wait()
    launch.wait_until_gone(family)
    assert machine.has("saved-0")


@pytest.fixture
def ssh(machine):
    machine.write("dsprune.py", RANK)
    machine.install(deepspeed=DEEPSPEED, ssh=SSH)
    return machine


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 75), (signal.SIGKILL, -signal.SIGKILL)])
def test_over_ssh_arguments_arrive_whole_and_every_node_saves(ssh, sent, status):
    ssh.write("hosts", "# two nodes\none slots=1\n\ntwo slots=1")
    job = ssh.start(HOSTFILE, "hosts", *AWKWARD)
    wait_until(lambda: ssh.has("started-0", "started-1"), 20)
    job.send_signal(sent)
    assert job.wait(20) == status
    wait_until(lambda: ssh.has("saved-0", "saved-1"), 20 if sent == signal.SIGKILL else 0)
    assert [json.loads(ssh.read(f"words-{rank}")) for rank in "01"] == [AWKWARD] * 2


def test_a_lost_node_stops_the_others(ssh):
    ssh.write("hosts", "one slots=1\ndown slots=1\n")
    assert ssh.start(HOSTFILE, "hosts", "prune").wait(20) == 255
    assert ssh.has("saved-0")
    assert "down ended with status 255" in ssh.read("log")


@pytest.mark.parametrize(
    ("hosts", "rank", "complaint"),
    [
        (None, "0", "does not exist"),
        ("# none\n", "0", "names no hosts"),
        ("one\n", "0", "NAME slots=GPUS"),
        ("one slots=1 two slots=1\n", "0", "NAME slots=GPUS"),
        pytest.param("\n" * 2**20 + "one slots=1\n", "0", "limit of 1 MiB", id="large"),
        ("one slots=1\none slots=1\n", "0", "one twice"),
        ("one slots=1\ntwo slots=1\n", "2", "from 0 to 1"),
        ("one slots=1\ntwo slots=1\n", "", "from 0 to 1"),
    ],
)
def test_bad_hostfiles_are_refused(ssh, hosts, rank, complaint):
    if hosts:
        ssh.write("hosts", hosts)
    assert ssh.start(HOSTFILE, "hosts", "prune", NODE_RANK=rank).wait(20) == 1
    assert complaint in ssh.read("log")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("start", ["", "# my nodes\n"])
def test_a_hostfile_as_editors_save_it_loses_no_host(machine, encoding, newline, start):
    text = f"{start}one slots=2 # the first\n\n two\tslots=8 max_slots=8 \nthree slots=1"
    (machine.folder / "hosts").write_text(text, encoding, newline=newline)
    machine.install(deepspeed='cp "$2" given; echo "$7" >meeting')
    assert machine.start(HOSTFILE, "hosts", "prune", NODE_RANK="2").wait(20) == 0
    assert fetch_hostfile(machine.folder / "given") == {"one": 2, "two": 8, "three": 1}
    assert machine.read("meeting") == "one\n"


class Job:
    """One Slurm job of three nodes, whose every attempt runs a shell script in place of dsprune."""

    def __init__(self, machine):
        self.machine, self.starts = machine, 0
        machine.install(srun=SRUN, scontrol=SCONTROL)
        machine.write("job", RUNNING)

    def start(self, script, words=("prune", "--out", "the run"), **variables):
        self.machine.install(dsprune=f"echo >>starts\n{script}")
        given = {"JOB_ID": 7, "JOB_NUM_NODES": 3, "JOB_NODELIST": "n[1-3]", "CPUS_ON_NODE": 8, "GPUS_ON_NODE": 4}
        given |= {"RESTART_COUNT": self.starts} if self.starts else {}
        self.starts += 1
        slurm = {f"SLURM_{name}": str(value) for name, value in given.items()}
        return self.machine.start(SLURM, *words, **slurm | {"MAX_ATTEMPTS": "3"} | variables)

    def requeues_after(self, script):
        before = self.count("requeues")
        self.start(script).wait(20)
        return self.count("requeues") > before

    def count(self, name):
        return self.machine.read(name).count("\n")


@pytest.fixture
def job(machine):
    return Job(machine)


@pytest.mark.parametrize(
    ("variables", "per_node", "expected"),
    [
        ({}, 4, "5 1 12 4 n1-fast"),
        ({"SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "", "SLURM_NTASKS_PER_NODE": "6"}, 6, "5 1 6 6 127.0.0.1"),
    ],
)
def test_slurm_tasks_learn_their_place_and_arguments(job, machine, variables, per_node, expected):
    script = 'printf \'%s\\n\' "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR" "$@" >seen'
    words = ["prune", "--out=the run", *AWKWARD]
    assert job.start(script, words, **variables).wait(20) == 0
    assert machine.read("seen").splitlines() == [expected, *words]
    assert {f"--ntasks-per-node={per_node}", "--distribution=block"} <= set(machine.read("srun-words").splitlines())
    assert not machine.has("the run")


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (75, True), (137, True)])
def test_slurm_requeues_all_but_success_and_bad_input(job, machine, status, requeued):
    assert job.start(f"exit {status}").wait(20) == status
    assert job.count("requeues") == requeued
    assert machine.has("slurm-7.attempts") == requeued


@pytest.mark.parametrize(
    ("name", "progress"),
    [
        ("checkpoints/step-000000002", True),
        ("cocurve/round-1", True),
        ("curvature/ab.safetensors", True),
        ("own-text/prose.safetensors", True),
        ("model", True),
        ("checkpoints/.step-000000002.partial", False),
        ("checkpoints/damaged-step-000000002", False),
        ("tensorboard/events", False),
    ],
)
def test_only_progress_earns_more_attempts(job, name, progress):
    assert job.requeues_after("exit 75")
    assert job.requeues_after("exit 75")
    assert job.requeues_after(f"mkdir -p 'the run/{name}'; exit 75") == progress


def test_losing_and_regaining_a_checkpoint_is_no_progress(job, machine):
    save, lose = "mkdir -p 'the run/checkpoints/step-1'; exit 75", "rm -r 'the run/checkpoints'; exit 75"
    assert [job.requeues_after(script) for script in (save, lose, save, lose)] == [True, True, True, False]
    assert "Giving up: 3 attempts" in machine.read("log")


def test_attempts_that_are_killed_outright_count(job):
    assert [job.start("kill -KILL 0").wait(20) for _ in range(4)] == [-signal.SIGKILL] * 3 + [1]
    assert job.count("starts") == 3


def test_a_new_job_ignores_the_record_of_an_old_one_with_its_number(job, machine):
    machine.write("slurm-7.attempts", "3\n")
    assert job.start("exit 0").wait(20) == 0


def test_the_warning_reaches_the_ranks_and_the_requeue_follows_their_save(job, machine):
    machine.write("rank.py", RANK)
    machine.install(scontrol=f"[[ $1 != requeue || -e saved-5 ]] || touch early\n{SCONTROL}")
    attempt = job.start("exec python rank.py")
    wait_until(lambda: machine.has("started-5"), 20)
    attempt.send_signal(signal.SIGUSR1)
    assert attempt.wait(20) == 75
    assert (machine.read("saved-5"), job.count("requeues"), machine.has("early")) == ("SIGUSR1", 1, False)


@pytest.mark.parametrize(
    ("record", "requeued"),
    [
        pytest.param("Reason=None EndTime=11:00 PreemptTime=None", False, id="scancel"),
        pytest.param("Reason=None EndTime=11:01 PreemptTime=11:00", False, id="scancel in the grace time"),
        pytest.param("Reason=None EndTime=11:00 PreemptTime=11:00", True, id="pre-empted"),
        pytest.param("Reason=TimeLimit EndTime=12:00 PreemptTime=None", True, id="time limit"),
    ],
)
def test_a_job_that_slurm_ends_is_requeued_unless_cancelled(job, machine, record, requeued):
    attempt = job.start("trap '' USR1; touch started; until [[ -e released ]]; do sleep 0.05; done; exit 75")
    wait_until(lambda: machine.has("started"), 20)
    machine.write("job", f"JobState=COMPLETING {record}")
    attempt.terminate()
    # With the ranks still running, since SIGKILL may come before they stop.
    wait_until(lambda: job.count("requeues") or "cancelled" in machine.read("log"), 20)
    machine.write("released", "")
    assert attempt.wait(20) == 75
    assert job.count("requeues") == requeued


@pytest.mark.parametrize(
    ("words", "variables", "complaint"),
    [
        (["prune"], {}, "Give --out"),
        (["prune", "--out", "run"], {"SLURM_JOB_ID": ""}, "with sbatch"),
        (["prune", "--out", "run"], {"MAX_ATTEMPTS": "0"}, "MAX_ATTEMPTS"),
        (["prune", "--out", "run"], {"SLURM_CPUS_ON_NODE": "1"}, "--exclusive"),
        (["prune", "--out", "run"], {"SLURM_GPUS_PER_TASK": "1"}, "--gpus-per-node"),
    ],
)
def test_bad_submissions_start_nothing(job, machine, words, variables, complaint):
    assert job.start("exit 0", words, **variables).wait(20) == 1
    assert complaint in machine.read("log")
    assert job.count("starts") == job.count("requeues") == 0


def test_real_slurm_saves_on_the_warning_requeues_and_finishes(trained, text, tmp_path):
    if not shutil.which("sinfo") or launch.run("timeout", 5, "sinfo", check=False).returncode:
        pytest.skip("no Slurm: sinfo does not answer")
    run, log = tmp_path / "the {run}", tmp_path / "log"
    words = [*prune(trained, text, run, "40k"), "--checkpoint-every", "3"]
    environment = launch.ON_CPU | {"PATH": f"{launch.BIN}:{os.environ['PATH']}"}
    options = ["--parsable", "--nodes=1", "--ntasks-per-node=2", "--time=30", f"--output={log}"]
    number = launch.run("sbatch", *options, SLURM, *words, cwd=tmp_path, env=environment).stdout.split(";")[0].strip()

    def ended():
        time.sleep(0.5)
        return not launch.run("squeue", "--noheader", "--jobs", number, check=False).stdout

    try:
        wait_until(lambda: any(run.glob("checkpoints/step-*")) or ended(), 300)
        launch.run("scancel", "--batch", "--signal=USR1", number)  # what Slurm sends before the time limit
        wait_until(ended, 600)
    finally:
        launch.run("scancel", number, check=False)
    said = log.read_text()
    assert "status 75" in said
    assert said.count("2 × cpu") == 2
    stopped_at = int(said.split("Stopped and saved at step ")[1].split(".")[0])
    assert json.loads((run / "summary.json").read_text())["resumed_from_step"] == stopped_at
    assert said.endswith("Done.\n")
