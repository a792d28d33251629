"""Where a run starts: afresh, at its own newest checkpoint, or at another run's. One process decides for the job.

It looks only at manifests and sizes. The ranks check the tensors as they load them, each its own share.
"""

import secrets
from pathlib import Path

from pydantic import BaseModel

from shardwise.checkpoint.changes import check_branch, check_resume, inheritance
from shardwise.checkpoint.manifest import Damaged
from shardwise.checkpoint.pretrained import find_weights
from shardwise.checkpoint.reader import Saved, kept_steps, open_checkpoint
from shardwise.config.files import Table, user_path
from shardwise.config.kernels import Kernels
from shardwise.config.load import changed
from shardwise.config.run import Run
from shardwise.data.dataset import Dataset
from shardwise.errors import InputError
from shardwise.train.folder import RunFolder
from shardwise.train.origin import check_tokenizer, keep_origin


class Start(BaseModel):
    attempt: str = ""  # tells this launch from every other
    finished_at: int = 0  # the step of a run that has nothing left to do
    resumes: bool = False
    source: str | None = None  # the `out` whose checkpoint is loaded
    steps: list[int] = []  # to try there, in this order
    surplus_tokens: int = 0
    inherited: Table = {}  # settings that the checkpoint adds to the run's
    kernels: Kernels = {}  # that a resumed run had
    earlier: Path | None = None  # where an earlier run's files went
    damage: list[str] = []  # found in a finished run


def begin(run: Run, folder: RunFolder, fresh: bool) -> Start:
    """Chooses the start and, unless the run is finished, makes the folder ready for the ranks."""
    start = choose_start(run, folder, fresh)
    if not start.finished_at:
        folder.begin(changed(run, start.inherited), start.attempt)
        if run.checkpoint.enabled:
            keep_origin(run, folder, user_path(start.source) if start.source and not start.resumes else None)
    return start


def choose_start(run: Run, folder: RunFolder, fresh: bool) -> Start:
    """Refuses what cannot work before it changes anything. Unless the run is finished, it leaves the folder locked."""
    if folder.path.is_dir():
        folder.lock()
    if not fresh and folder.shelf.steps():
        start = _resume(run, folder)
    else:
        start = Start() if fresh else _finished_without_saving(run, folder)
        if not start.finished_at:
            start = _branch(run, run.checkpoint.branch, folder) if run.checkpoint.branch else start
            if not start.source:
                find_weights(run)
            start.earlier = folder.set_aside()
    start.attempt = secrets.token_hex(4)
    return start


def position_after(saved: Saved, run: Run, dataset: Dataset, resumes: bool) -> int:
    """The checkpoint's place in the data, counted in samples of this run's length."""
    # A resume keeps its place even under other paths, since the files may only have moved with it.
    if not resumes and run.data.paths != saved.run.data.paths:
        return 0
    if dataset.training.examples and not run.data.pack_examples:  # one to a sample, however long
        return saved.position
    return -(-saved.position * saved.run.train.seq_len // run.train.seq_len)


def surplus_tokens(run: Run, saved: Saved) -> int:
    """How many more tokens the checkpoint has seen than its steps would have taken in batches of this run's size."""
    return saved.progress.tokens - run.tokens_after(saved.step)


def paced(run: Run, surplus: int) -> Run:
    """A run whose length is in tokens or epochs still ends there, after its batch size has changed on the way."""
    length = {}
    if run.train.tokens:
        length = {"tokens": max(1, run.train.tokens - surplus)}
    elif run.data.epochs:
        length = {"steps": max(1, run.steps - surplus // run.tokens_per_step)}
    return run.model_copy(update={"train": run.train.model_copy(update=length)})


def _resume(run: Run, folder: RunFolder) -> Start:
    def is_last(saved: Saved) -> bool:
        return saved.step >= paced(run, surplus_tokens(run, saved)).last_step

    def check(saved: Saved) -> None:
        check_resume(run, saved)
        saved.check() if is_last(saved) else saved.check_sizes()  # no rank will read a finished run's

    damage: list[Damaged] = []
    newest = open_checkpoint(run.out, on_damaged=damage.append, check=check)
    if is_last(newest):
        return Start(finished_at=newest.step, damage=list(map(str, damage)))
    if (unsaved := _finished_without_saving(run, folder)).finished_at:
        return unsaved
    check_tokenizer(run, folder.path)
    inherited = inheritance(run, newest)
    if newest.run.train.expert_kernels == "pytorch" and "expert_kernels" not in run.train.model_fields_set:
        inherited["train"] = {"expert_kernels": "pytorch"}  # as in every checkpoint from before the kernel check
    if run.checkpoint.branch and not run.checkpoint.branch_step:
        inherited["checkpoint"] = {"branch_step": newest.run.checkpoint.branch_step}
    if "keep" not in run.checkpoint.model_fields_set and newest.run.checkpoint.keep > run.checkpoint.keep:
        inherited.setdefault("checkpoint", {})["keep"] = newest.run.checkpoint.keep  # a forgotten key deletes nothing
    steps, surplus = folder.shelf.steps()[::-1], surplus_tokens(run, newest)
    return Start(
        resumes=True, source=run.out, steps=steps, surplus_tokens=surplus, inherited=inherited, kernels=newest.kernels
    )


def _finished_without_saving(run: Run, folder: RunFolder) -> Start:
    last = 0 if run.checkpoint.enabled else folder.last_step()
    return Start(finished_at=last if last >= run.last_step else 0)


def _branch(run: Run, source: str, folder: RunFolder) -> Start:
    if user_path(source).resolve() == folder.path.resolve():
        raise InputError(f"checkpoint.branch = {source!r} is this run's own out; give the branch another out")
    step = run.checkpoint.branch_step
    check_branch(run, saved := open_checkpoint(source, step, check=Saved.check_sizes))
    check_tokenizer(run, user_path(source))
    inherited = {} if "bias" in run.routing.model_fields_set else inheritance(run, saved)
    inherited["checkpoint"] = {"branch_step": saved.step}  # the trunk may train on
    return Start(source=source, steps=[step] if step else kept_steps(source)[::-1], inherited=inherited)
