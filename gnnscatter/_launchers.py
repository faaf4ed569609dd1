"""Which task of how many this process is, from the variables that srun or mpirun gave it.

Nothing here is collective. Launchers nest, as mpirun in a batch script or torchrun under srun, and
a process inherits the variables of them all. So they are tried from the innermost outwards.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

#: Names the task that a process has taken, and that process. Its children inherit the variable.
_TAKEN = "GNNSCATTER_TASK"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here on
_BY_HAND = (
    "give each task RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT, or set WORLD_SIZE=1 "
    "to make each a job of its own"
)


class Task(NamedTuple):
    """One of the processes that a launcher has started together."""

    launcher: str
    rank: int
    size: int
    local_rank: int
    on_one_host: bool
    #: Equal for these tasks, and for no others. Empty if the launcher gives nothing of the kind.
    job: str
    #: The host of rank 0, if the launcher tells.
    first_host: str | None = None


class _Variables(NamedTuple):
    """What one launcher calls the fields of a `Task`."""

    launcher: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...] = ()


def _with_prefix(launcher: str, prefix: str, *job: str) -> _Variables:
    rank, size, local_rank, local_size = (
        f"{prefix}_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    return _Variables(launcher, rank, size, local_rank, local_size, job)


# These may start their helpers with srun, whose variables then describe the helpers.
_MPI = (
    _with_prefix("jsrun", "JSM_NAMESPACE"),
    # Open MPI 4's namespace is a short hash. The second variable is a random key for the job.
    _with_prefix(
        "mpirun", "OMPI_COMM_WORLD", "PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"
    ),
    _with_prefix("mpirun_rsh", "MV2_COMM_WORLD"),
    _Variables("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # Hydra
)
# srun's MPI plugins set these too, so they count only outside of its steps.
_PALS = _Variables(
    "mpiexec", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", ("PALS_APID",)
)
_OTHER_RANKS = "PMI_RANK", "PMI_ID", "PMIX_RANK"


def launched_task() -> Task | None:
    """None for a process that is alone, or whose place torch's own variables give."""
    if has_torchs_variables() or os.environ.get("WORLD_SIZE") == "1":
        return None
    task = _innermost_task()
    if task is None or task.size == 1:
        _check_is_alone()
        return None
    taken, _, process = os.environ.get(_TAKEN, "").rpartition(" ")
    return None if taken == _name(task) and process != str(os.getpid()) else task


def take(task: Task) -> None:
    """From now on this process is `task`, and a program that it starts is not."""
    os.environ[_TAKEN] = f"{_name(task)} {os.getpid()}"


def has_torchs_variables() -> bool:
    """As under torchrun and `gs.spawn`."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _name(task: Task) -> str:
    return f"{task.launcher} {task.job} {task.rank}/{task.size}"


def _innermost_task() -> Task | None:
    for names in _MPI:
        if names.rank in os.environ and names.local_rank in os.environ:
            return _mpi_task(names)
    if task := _slurm_task():
        return task
    if _is_given(_PALS.rank):
        return _mpi_task(_PALS)
    for name in (*_OTHER_RANKS, *(names.rank for names in _MPI)):
        if _is_given(name) and os.environ.get("PMI_SIZE") != "1":
            raise ValueError(
                f"a launcher must tell each task its place in the job, but this one gives little "
                f"more than {name}={os.environ[name]}; {_BY_HAND}"
            )
    return None


def _is_given(name: str) -> bool:
    """Whether a launcher has set this variable for this program, and not for an earlier step."""
    if name not in os.environ or not _only_inherited_a_step():
        return name in os.environ
    shell = int(os.environ["SLURM_TASK_PID"])
    return f"{name}={os.environ[name]}" not in _words_of(shell, "environ")


def _check_is_alone() -> None:
    """Some of torch's variables say that there are other ranks, but not enough to find them."""
    rank, size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE")
    # WORLD_SIZE by itself says nothing: batch scripts export it for the steps that they start.
    if rank != "0" or (size and "LOCAL_RANK" in os.environ):
        given = f"WORLD_SIZE={size}" if size else f"RANK={rank}"
        raise ValueError(f"RANK and WORLD_SIZE go together, but there is only {given}; {_BY_HAND}")


def _number(name: str) -> int:
    if not (text := os.environ.get(name, "")).isdecimal():
        raise ValueError(
            f"the launcher's {name} must be a whole number, but is {text or 'not set'}; {_BY_HAND}"
        )
    return int(text)


def _mpi_task(names: _Variables) -> Task:
    has_own_size = names.size in os.environ or "WORLD_SIZE" not in os.environ
    size = _number(names.size if has_own_size else "WORLD_SIZE")
    on_one_host = os.environ.get(names.local_size) == str(size)
    job = " ".join(os.environ[name] for name in names.job if name in os.environ)
    if not job and on_one_host:
        job = _launching_process(names.rank)
    rank, local_rank = _number(names.rank), _number(names.local_rank)
    return Task(names.launcher, rank, size, local_rank, on_one_host, job)


def _launching_process(variable: str) -> str:
    """The nearest ancestor that was started without this task's rank: wrappers inherit theirs."""
    mine, process = f"{variable}={os.environ[variable]}", os.getppid()
    with contextlib.suppress(OSError):
        while mine in _words_of(process, "environ"):
            process = _parent_of(process)
        if process > 1:  # else the launcher is outside of this container
            return f"process {process} of {os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _slurm_task() -> Task | None:
    """SLURM_NTASKS and SLURM_PROCID are no sign of srun: a batch script has them too."""
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP or _only_inherited_a_step():
        return None
    size = _number("SLURM_STEP_NUM_TASKS")
    if os.environ.get("PMI_SIZE", str(size)) != str(size):  # another launcher, within the step
        return None
    rank, local_rank = _number("SLURM_PROCID"), _number("SLURM_LOCALID")
    # Tasks that were placed by hand need not begin on the first node.
    in_order = rank > 0 or os.environ.get("SLURM_NODEID") == "0"
    first = first_host(os.environ.get("SLURM_STEP_NODELIST", "")) if in_order else None
    job = f"{os.environ.get('SLURM_JOB_ID')}.{step}"
    return Task("srun", rank, size, local_rank, _number("SLURM_STEP_NUM_NODES") == 1, job, first)


def _only_inherited_a_step() -> bool:
    """Whether the other tasks of the step that the variables describe do not run this program."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        task = int(os.environ["SLURM_TASK_PID"])
        # A batch script that a task has submitted keeps the variables of that task's step.
        daemon = " ".join(_words_of(_parent_of(task), "cmdline"))
        if re.match(r"slurmstepd: \[\S+\.(batch|interactive)\b", daemon):
            return True
        # Under `srun --pty bash` only task 0 has the terminal. The other shells end at once.
        command = " ".join(_words_of(task, "cmdline"))
        is_shell = re.fullmatch(r"(\S*/)?-?(ba|da|z|k|t?c|fi)?sh( -[il]+| --\S+)*", command)
        return bool(is_shell) and "SLURM_PTY_PORT" in os.environ
    return False


def first_host(hosts: str) -> str | None:
    """Of a list in Slurm's notation, such as `rack[2-3]-gpu[07,09-12],login`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0] or None


def _words_of(process: int, file: str) -> list[str]:
    with contextlib.suppress(PermissionError):  # a daemon of root's
        return os.fsdecode(Path(f"/proc/{process}/{file}").read_bytes()).rstrip("\0").split("\0")
    return []


def _parent_of(process: int) -> int:
    return int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
