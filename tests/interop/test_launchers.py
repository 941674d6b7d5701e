"""The reference run under real launchers, and across a network."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from conftest import PROGRAM
from reference_run import ROOT, assert_reference_run, reference_config


@pytest.fixture
def train(tmp_path):
    flags = [f"--job.dump_folder={tmp_path}", "--job.device=cpu", "--comm.init_timeout_seconds=60"]
    return [PROGRAM, "train", reference_config(), *flags]


@contextmanager
def started(command, variables=None):
    environment = os.environ | (variables or {})
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_together(*launches):
    with ExitStack() as stack:
        processes = [stack.enter_context(started(*launch)) for launch in launches]
        assert [process.wait(timeout=180) for process in processes] == [0] * len(processes)


def test_torchrun_restarts_the_run_from_its_checkpoint(train, tmp_path, port):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    # The first attempt gets to step 7 and then fails.
    script = '[ "$TORCHELASTIC_RESTART_COUNT" = 0 ] || exec "$@"; '
    script += f'"$@" --training.steps=7 && touch "{tmp_path}/failed"; exit 1'
    flags = ["--lr_scheduler.total_steps=20", "--checkpoint.enable"]
    run_together([[*torchrun, "sh", "-c", script, "sh", *train, *flags]])
    assert (tmp_path / "failed").exists()
    assert (tmp_path / "checkpoint/step-7").exists()
    assert_reference_run(tmp_path, 2)


def test_torchrun_repeats_each_launch_on_the_ranks_that_it_had(train, tmp_path, port):
    run, again = tmp_path / "run", tmp_path / "again"
    train += [f"--job.dump_folder={run}", "--lr_scheduler.total_steps=20", "--checkpoint.enable"]
    run_together([[*train, "--training.steps=7"]])
    run_together([[*train, "--nproc=2"]])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    run_together([[*torchrun, PROGRAM, "train", "--repeat", run, f"--job.dump_folder={again}"]])
    launches = [json.loads(line) for line in (again / "launches.jsonl").read_text().splitlines()]
    assert [(launch["ranks"], launch["last_step"]) for launch in launches] == [(1, 7), (2, 20)]
    assert_reference_run(again, 2)


def test_two_agents_of_torchrun_that_count_restarts_differently(train, tmp_path, two_hosts):
    def agent(index):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2", "--max-restarts=1"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", f"--rdzv-conf=is_host={1 - index}"]
        # The second machine's first rank fails. The first machine's agent only follows, and counts no restart.
        script = f'echo $TORCHELASTIC_RESTART_COUNT >"{tmp_path}/restarts-{index}"; '
        script += f'[ "{index}$TORCHELASTIC_RESTART_COUNT" = 10 ] || exec "$@"; sleep 3; exit 1'
        namespace = ["ip", "netns", "exec", two_hosts[index]]
        return [[*namespace, *torchrun, f"--local-addr=10.77.0.{index + 1}", "sh", "-c", script, "sh", *train]]

    run_together(agent(0), agent(1))
    assert [(tmp_path / f"restarts-{index}").read_text() for index in (0, 1)] == ["0\n", "1\n"]
    assert_reference_run(tmp_path, 2)


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [(0, 0, False), (2, 0, False), (130, 0, False), (143, 0, False), (129, 0, False), (134, 20, False)]
    + [
        (1, 0, True),
        (134, 19, True),
        (137, 0, True),
        (139, 0, True),
        (138, 99, True),
        (140, 99, True),
        (152, 99, True),
    ],
)
def test_the_batch_script_requeues_any_failure(tmp_path, status, restarts, requeued):
    for name, script in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    result = subprocess.run([ROOT / "scripts/slurm.sbatch"], env=variables, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (status, "requeue 7\n" if requeued else "")


def test_the_batch_script_passes_its_cores_to_srun(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$SRUN_CPUS_PER_TASK"\n')
    (tmp_path / "srun").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "12"}
    assert subprocess.check_output([ROOT / "scripts/slurm.sbatch"], env=variables, text=True, timeout=60) == "12\n"


def wait_for_steps(folder):
    end = time.monotonic() + 120
    while not ((folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size):
        assert time.monotonic() < end
        time.sleep(0.05)


def assert_last_step_is_saved(folder):
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert (folder / f"checkpoint/step-{last}").exists()


ENDLESS = ["--training.steps=1000000", "--checkpoint.enable", "--checkpoint.interval=1000000", "--metrics.log_freq=1"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_whose_terminal_is_gone_saves(train, tmp_path, ranks):
    master, terminal = pty.openpty()
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", *map(str, train), *ENDLESS, f"--nproc={ranks}"]
    with subprocess.Popen(command, cwd=ROOT, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        try:
            os.close(terminal)
            wait_for_steps(tmp_path)
            os.close(master)
            assert process.wait(timeout=120) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert_last_step_is_saved(tmp_path)


def test_a_sigterm_to_torchrun_saves(train, tmp_path, port):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    with started([*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", *train, *ENDLESS]) as agent:
        wait_for_steps(tmp_path)
        agent.terminate()
        agent.wait(timeout=120)
    assert_last_step_is_saved(tmp_path)


def with_own_mounts(script):
    """The start of a command that runs after `script`, whose mounts no other process sees."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("mount namespaces cannot be made")
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]


def test_auto_does_not_take_the_cpu_beside_a_gpu_that_it_cannot_use(tmp_path):
    with_driver = with_own_mounts("mount -t tmpfs none /dev && touch /dev/nvidiactl && mknod /dev/urandom c 1 9")
    command = [*with_driver, PROGRAM, "train", reference_config(), f"--job.dump_folder={tmp_path}/run"]
    command += ["--training.steps=1"]
    unset = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}

    def finish(device, variables):
        flag = f"--job.device={device}"
        return subprocess.run([*command, flag], cwd=ROOT, env=variables, capture_output=True, text=True, timeout=120)

    refused = finish("auto", unset)
    assert refused.returncode == 2 and "NVIDIA driver" in refused.stderr and not (tmp_path / "run").exists()
    assert finish("cpu", unset).returncode == 0
    assert finish("auto", unset | {"CUDA_VISIBLE_DEVICES": ""}).returncode == 0


@pytest.fixture
def mpirun(two_hosts):
    mpirun = shutil.which("mpirun", path=f"{os.environ.get('MESHTRAIN_TEST_MPI')}/bin:{os.environ['PATH']}")
    if mpirun is None:
        pytest.skip("there is no mpirun")
    # It listens on a network even for one machine, so it gets one of its own.
    return ["ip", "netns", "exec", two_hosts[0], mpirun, "--allow-run-as-root", "--oversubscribe", "-n", 2]


def test_mpirun(train, tmp_path, mpirun):
    run_together([[*mpirun, *train]])
    assert_reference_run(tmp_path, 2)


def variables_of_srun(task, ranks_per_task):
    on_two_nodes = ranks_per_task > 1
    values = dict(JOB_ID=os.getpid(), STEP_ID=ranks_per_task, PROCID=task, NTASKS=2, STEP_NUM_TASKS=2)
    values |= dict(LOCALID=0, NODEID=task) if on_two_nodes else dict(LOCALID=task, NODEID=0)
    values |= dict(STEP_TASKS_PER_NODE="1(x2)" if on_two_nodes else 2, STEP_NODELIST="127.0.0.[1-2]")
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize("ranks_per_task", [1, 2])
def test_the_variables_of_srun(train, tmp_path, ranks_per_task):
    flags = ["--nproc=2", "--training.local_batch_size=1"] if ranks_per_task > 1 else []
    run_together(*([[*train, *flags], variables_of_srun(task, ranks_per_task)] for task in (0, 1)))
    assert_reference_run(tmp_path, 2 * ranks_per_task)


@pytest.fixture
def two_hosts():
    """Network namespaces that have only each other, at 10.77.0.1 and 10.77.0.2."""
    names = [f"meshtrain-{os.getpid()}-{index}" for index in (1, 2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made: {error}")
        for index, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{index}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


def test_two_machines_on_a_network(train, tmp_path, two_hosts):
    flags = ["--nproc=2", "--nnodes=2", "--master-addr=10.77.0.1", "--parallelism.tensor_parallel_degree=2"]
    run_together(
        *(
            [["ip", "netns", "exec", host, *train, *flags, f"--node-rank={index}"]]
            for index, host in enumerate(two_hosts)
        )
    )
    assert_reference_run(tmp_path, 2)


@pytest.mark.parametrize("own_entry", ["10.77.0.1", "127.0.1.1"])
def test_the_first_machine_listens_only_where_the_others_reach_it(train, tmp_path, two_hosts, own_entry):
    def machine(index, address, variables):
        hosts = tmp_path / f"hosts-{index}"
        hosts.write_text(f"{address} first\n")
        inside = ["ip", "netns", "exec", two_hosts[index], *with_own_mounts(f"mount --bind {hosts} /etc/hosts")]
        flags = ["--nnodes=2", "--master-addr=first", f"--node-rank={index}"]
        return started([*inside, *train, *ENDLESS, *flags], variables)

    named = {"GLOO_SOCKET_IFNAME": "wire" if own_entry == "127.0.1.1" else ""}
    with machine(0, own_entry, named) as first, machine(1, "10.77.0.1", {}) as second:
        wait_for_steps(tmp_path)
        sockets = subprocess.check_output(["ip", "netns", "exec", two_hosts[0], "ss", "-Hltn"], text=True)
        first.terminate()
        assert [first.wait(timeout=120), second.wait(timeout=120)] == [128 + signal.SIGTERM] * 2
    listening = [line.split()[3] for line in sockets.splitlines()]
    assert "10.77.0.1:29500" in listening and all(place.startswith("10.77.0.1:") for place in listening)


@pytest.fixture
def race(train, tmp_path):
    """The start of a race, each of whose processes notes its status, and whatever it prints, in a file."""
    # The names cannot come from `$$`, which torchrun turns into one dollar sign.
    script = f'out=$(mktemp "{tmp_path}/printed-XXXXXX"); end=$(mktemp "{tmp_path}/status-XXXXXX"); '
    script += '"$@" >"$out"; status=$?; echo $status >"$end"; exit $status'
    return ["sh", "-c", script, "sh", PROGRAM, "compare", *train[2:], "--json"]


def report_of_race(folder, processes, status=0):
    assert [file.read_text() for file in folder.glob("status-*")] == [f"{status}\n"] * processes
    (printed,) = filter(None, (file.read_text() for file in folder.glob("printed-*")))
    return json.loads(printed)


def under_torchrun(host, index, command):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2", "--nproc-per-node=2"]
    return ["ip", "netns", "exec", host, *torchrun, "--master-addr=10.77.0.1", f"--node-rank={index}", *command]


def test_two_machines_under_torchrun_compare_three_layouts(race, tmp_path, two_hosts):
    data_ranks = {"fsdp=2,tp=2": 2, "fsdp=2": 2, "pp=2,tp=2": 1}
    command = [*race, *(f"--layout={layout}" for layout in data_ranks), f"--html={tmp_path}/page.html"]
    run_together(*([under_torchrun(host, index, command)] for index, host in enumerate(two_hosts)))
    report = report_of_race(tmp_path, 4)
    assert [run["layout"] for run in report["runs"]] == list(data_ranks)
    assert report["pass"] and report["fastest"] in [run["run"] for run in report["runs"]]
    assert all(layout in (tmp_path / "page.html").read_text() for layout in data_ranks)
    for layout, ranks in data_ranks.items():
        assert_reference_run(tmp_path / layout, ranks)


def ranks_in(host):
    for pid in subprocess.check_output(["ip", "netns", "pids", host], text=True).split():
        if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"meshtrain\0train"):
            yield int(pid)


def test_a_killed_rank_does_not_make_torchrun_end_the_race(race, tmp_path, two_hosts):
    doomed = "fsdp=2,tp=2,training.steps=1000000"
    command = [*race, "--training.steps=2", f"--layout={doomed}", "--layout=fsdp=2,cp=2"]
    # torchrun ends a machine's processes once one has failed, and the shells must live to note their status.
    command[2] = f"trap : TERM; {command[2]}"
    with ExitStack() as stack:
        agents = [stack.enter_context(started(under_torchrun(host, i, command))) for i, host in enumerate(two_hosts)]
        wait_for_steps(tmp_path / doomed)
        os.kill(next(ranks_in(two_hosts[1])), signal.SIGKILL)
        assert all(agent.wait(timeout=180) != 0 for agent in agents)
    killed, later = report_of_race(tmp_path, 4, status=3)["runs"]
    assert "killed by signal 9" in killed["failure"]
    assert later["failure"] is None and later["steps"] == 2


def test_a_race_under_mpirun(race, tmp_path, mpirun):
    run_together([[*mpirun, *race, "--training.steps=2", "--layout=fsdp=1", "--layout=tp=2"]])
    assert report_of_race(tmp_path, 2)["pass"]


@pytest.mark.parametrize("ranks_per_task", [1, 2])
def test_a_race_under_the_variables_of_srun(race, tmp_path, ranks_per_task):
    command = [*race, "--training.steps=2", "--layout=fsdp=1", f"--layout=fsdp={ranks_per_task},tp=2"]
    command += ["--nproc=2"] if ranks_per_task > 1 else []
    run_together(*([command, variables_of_srun(task, ranks_per_task)] for task in (0, 1)))
    assert report_of_race(tmp_path, 2)["pass"]
