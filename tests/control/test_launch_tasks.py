"""What is made of a launcher's variables, and how its tasks meet. No launcher is needed."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import gnnscatter as gs
from gnnscatter import _meeting
from gnnscatter._launchers import Task, first_host, launched_task, take
from gnnscatter.launch import rank_and_size

BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0"
STEP = (
    f"{BATCH} SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=3 "
    "SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_STEP_NODELIST=gpu[08-09]"
)
HYDRA = "PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3"
PALS = "PALS_RANKID=5 PALS_LOCAL_RANKID=2 PALS_LOCAL_SIZE=3 PALS_APID=a"


def family(prefix):
    return f"{prefix}_RANK=5 {prefix}_SIZE=6 {prefix}_LOCAL_RANK=2 {prefix}_LOCAL_SIZE=3"


@pytest.fixture
def given(monkeypatch):
    def replace_environment(words):
        monkeypatch.setattr(os, "environ", dict(word.split("=") for word in words.split()))

    replace_environment("")
    return replace_environment


@pytest.mark.parametrize(
    ("words", "place"),
    [
        ("", None),
        (BATCH, None),
        (f"{BATCH} WORLD_SIZE=8 MASTER_ADDR=gpu08 MASTER_PORT=29500", None),
        (f"{STEP} SLURM_STEP_ID=4294967290", None),
        (f"{STEP} SLURM_STEP_ID=-6", None),
        (f"{STEP} SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_RANK=0", None),
        (f"{STEP} WORLD_SIZE=1", None),
        (STEP, (3, 4)),
        (f"{STEP} PMI_RANK=3 PMI_SIZE=4 PALS_RANKID=3", (3, 4)),
        (f"{STEP} RANK=9 WORLD_SIZE=16", (9, 16)),
        (f"{HYDRA} RANK=0 WORLD_SIZE=1", (0, 1)),
        (f"{STEP} {HYDRA}", (5, 6)),
        (f"{STEP} {family('OMPI_COMM_WORLD')}", (5, 6)),
        (f"{STEP} {family('OMPI_COMM_WORLD')} OMPI_COMM_WORLD_SIZE=1", None),
        (family("MV2_COMM_WORLD"), (5, 6)),
        (family("JSM_NAMESPACE"), (5, 6)),
        (f"{PALS} PMI_RANK=5 PMI_SIZE=6", (5, 6)),
        (f"{PALS} WORLD_SIZE=6", (5, 6)),
    ],
)
def test_the_innermost_launcher_gives_the_place(given, words, place):
    given(words)
    assert rank_and_size() == place


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (HYDRA, "MASTER_ADDR is not set; set MASTER_ADDR .* and MASTER_PORT"),
        (f"{HYDRA} MASTER_ADDR=localhost", "MASTER_ADDR is localhost"),
        (f"{HYDRA} MASTER_ADDR=192.0.2.1", "MASTER_PORT is not set"),
        (f"{STEP} SLURM_PROCID=0", "set MASTER_ADDR"),  # rank 0 is not on the first node
        (PALS, "PMI_SIZE must be a whole number, but is not set.*WORLD_SIZE"),
        ("PMIX_RANK=0", "PMIX_RANK=0; give each task RANK"),
        (f"{STEP} PMI_RANK=0 PMI_SIZE=9", "PMI_RANK=0; give each task RANK"),
        ("RANK=1", "only RANK=1"),
        ("WORLD_SIZE=2 LOCAL_RANK=0", "only WORLD_SIZE=2"),
    ],
)
def test_too_little_to_find_the_others_is_an_error(given, words, error):
    given(words)
    with pytest.raises(ValueError, match=error):
        _meeting.meet(launched_task(), 0.1)


def test_a_shell_of_srun_keeps_the_variables_of_its_mpi_plugin(given):
    options = {"env": {"PMIX_RANK": "0"}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/bin/sh"], **options) as shell:
        os.write(shell.stdin.fileno(), b"echo\n")
        shell.stdout.readline()  # it runs, so /proc shows its own command
        words = f"{STEP} SLURM_PTY_PORT=1 SLURM_TASK_PID={shell.pid}"
        given(f"{words} PMIX_RANK=0")
        assert rank_and_size() is None
        given(f"{words} PMIX_RANK=1")  # another launcher, started from that shell
        with pytest.raises(ValueError, match="PMIX_RANK=1"):
            rank_and_size()


def test_the_first_host_of_slurms_list():
    lists = {"a": "a", "a,b[1-2]": "a", "n[07,09-12],m": "n07", "r[2-3]-g[10-11]x": "r2-g10x"}
    assert {hosts: first_host(hosts) for hosts in lists} == lists


def test_a_task_is_taken_by_one_process(given, monkeypatch):
    given(STEP)
    take(task := launched_task())
    assert launched_task() == task == Task("srun", 3, 4, 1, False, "7.3", "gpu08")
    monkeypatch.setattr(os, "getpid", os.getppid)
    assert launched_task() is None
    os.environ["SLURM_STEP_ID"] = "4"  # a step that the rank has started
    assert launched_task().job == "7.4"


@pytest.mark.parametrize(
    ("cards", "words", "adopted", "in_use", "card"),
    [
        (4, f"{STEP} LOCAL_RANK=0", False, False, 1),
        (1, STEP, False, False, 0),  # --gpus-per-task=1
        (4, f"{STEP} {HYDRA}", False, False, 2),
        (4, f"{STEP} RANK=7 WORLD_SIZE=8 LOCAL_RANK=3", False, False, 3),
        (4, STEP, True, False, 1),
        (4, STEP, True, True, 0),
    ],
)
def test_the_card_of_a_task(given, monkeypatch, cards, words, adopted, in_use, card):
    given(words)
    answers = {"device_count": cards, "current_device": 0, "is_initialized": in_use}
    for name, answer in (answers | {"set_device": None}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    local_rank = gs.mesh._local_rank(launched_task(), adopted)
    assert gs.mesh._checked_device("cuda", local_rank) == torch.device("cuda", card)


@pytest.mark.parametrize(("cards", "with_nccl"), [("ab", True), ("aa", False), (["a", ""], False)])
def test_nccl_needs_a_card_for_each_task(monkeypatch, cards, with_nccl):
    monkeypatch.setattr(gs.mesh, "_card", lambda card: card)
    store = dist.HashStore()

    def library(rank):
        return gs.mesh._agreed_library(cards[rank], store, SimpleNamespace(rank=rank, size=2))

    with ThreadPoolExecutor(2) as threads:
        assert ["nccl" in each for each in threads.map(library, range(2))] == [with_nccl] * 2


def task_of(job, rank, size=2):
    return Task("srun", rank, size, rank, True, f"{os.getpid()} {job}")


@pytest.mark.parametrize("doors", ["by name", "at the same ports"])
def test_two_jobs_on_a_host_do_not_meet(monkeypatch, doors):
    if doors != "by name":
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            ports = [each.getsockname()[1] for each in (a, b)]
        real = _meeting._key_and_doors
        monkeypatch.setattr(_meeting, "_key_and_doors", lambda task: (real(task)[0], ports))
    tasks = [task_of(job, rank, 3) for rank in (2, 0, 1) for job in "ab"]
    with ThreadPoolExecutor(len(tasks)) as threads:
        stores = list(threads.map(lambda task: _meeting.meet(task, 60), tasks))
    for task, store in zip(tasks, stores, strict=True):
        store.append("jobs", task.job[-1])
    assert [store.get("jobs") for store in stores] == [b"aaa", b"bbb"] * 3


def test_a_task_that_never_comes_is_named():
    for rank, missing in (0, "rank 1, rank 2"), (1, "rank 0"):
        with pytest.raises(gs.RankFailure, match=f"^{missing} did not arrive.*WORLD_SIZE=1"):
            _meeting.meet(task_of("late", rank, 3), 0.1)


def test_two_processes_of_one_task_are_refused():
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(_meeting.meet, task_of("twice", r, 3), 60) for r in (0, 1, 1)]
    assert "two came as rank 1" in str(calls[0].exception())
    assert all("rank 0 ended in gs.init" in str(call.exception()) for call in calls[1:])
