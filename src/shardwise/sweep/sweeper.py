"""Takes trials to their end. It remembers nothing of its own, so a sweep that starts again goes on where it was."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from shardwise.sweep.backends import run_here, send_to_slurm
from shardwise.sweep.folder import Listed, Manifest, SweepFolder
from shardwise.sweep.forecast import Forecaster
from shardwise.sweep.grid import Trial
from shardwise.sweep.ledger import Ledger

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 15.0  # a busy controller should not be asked often while nothing happens


@dataclass
class Sweeper:
    """Whoever uses it owns the folder."""

    folder: SweepFolder
    forecaster: Forecaster
    max_jobs: int  # in Slurm's queue; 0 runs the trials here, one at a time, so that none slows another
    show: Callable[[Ledger], None]
    warn: Callable[[str], None]

    def take_over(self) -> None:
        """Records what has ended since the last sweep here, and clears away what that one left half done."""
        if self.folder.exists():
            ledger = self._ledger()
            for name in (self.folder.begun() & ledger.verdicts.keys()) - ledger.jobs.keys():
                if not ledger.verdicts[name].is_final:
                    self.folder.trial(name).set_aside()

    def reopen(self, trials: Sequence[Trial], statuses: Collection[str]) -> None:
        """Those that have ended with one of these statuses become pending again."""
        for trial in trials if statuses else ():
            folder = self.folder.trial(trial.name)
            if not trial.skipped and (verdict := folder.verdict()) and verdict.status in statuses:
                folder.set_aside()

    def run(self, trials: Sequence[Trial]) -> Ledger:
        ledger, pause = self._enrol(trials), FIRST_PAUSE_S
        try:
            while True:
                self.show(ledger)
                before = dict(ledger.verdicts)
                waiting = [t for t in trials if before[t.name].status == "pending" and t.name not in ledger.jobs]
                if not waiting and not ledger.jobs:
                    return ledger
                if waiting and not self.max_jobs:
                    self._run_here(waiting[0], ledger)
                else:
                    self._submit(waiting, ledger)
                    time.sleep(pause)
                ledger.look(local_trial_lives=False, may_write=True)
                pause = min(1.2 * pause, LONGEST_PAUSE_S) if ledger.verdicts == before else FIRST_PAUSE_S
        except BaseException:
            ledger.look(local_trial_lives=False, may_write=True)
            raise

    def _enrol(self, trials: Sequence[Trial]) -> Ledger:
        """Trials of an earlier grid stay if they have been tried, or are still in the queue."""
        listed = {each.name: Listed(row=each.row, skipped=each.skipped) for each in trials}
        known, begun = self.folder.manifest().trials if self.folder.exists() else {}, self.folder.begun()
        earlier = {name: each for name, each in known.items() if name in begun and name not in listed}
        self.folder.save(Manifest(trials=listed | earlier))
        return self._ledger()

    def _ledger(self) -> Ledger:
        ledger = Ledger(self.folder)
        ledger.look(local_trial_lives=False, may_write=True)
        return ledger

    def _run_here(self, trial: Trial, ledger: Ledger) -> None:
        def on_start() -> None:
            ledger.look(local_trial_lives=True, may_write=True)
            self.show(ledger)

        assert trial.run
        run_here(
            trial.run, self.folder.trial(trial.name), self.forecaster.forecast(trial.run), self.folder.cluster, on_start
        )

    def _submit(self, waiting: list[Trial], ledger: Ledger) -> None:
        if not ledger.slurm_answers:
            return self.warn("Slurm does not answer; waiting until it does")
        for trial in waiting[: max(0, self.max_jobs - len(ledger.jobs))]:
            assert trial.run
            if busy := send_to_slurm(trial.run, self.folder.trial(trial.name), self.forecaster.forecast(trial.run)):
                return self.warn(f"{busy.rpartition('; change')[0]}; trying again later")
