"""Submits attempts as jobs, and tells from their files and one listing when each is over."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from harness.executors.base import LOST_WITH_THE_SCHEDULER, Exit
from harness.executors.slurm.allocation import Allocation
from harness.executors.slurm.cluster import Cluster
from harness.executors.slurm.commands import ListedJob, Slurm, SlurmRefused, SlurmUnreachable
from harness.executors.slurm.job.attempt import claim, has_successor, is_claimed, silent_ending, was_signalled
from harness.executors.slurm.job.folder import JOB, JobFolder, JobRequest
from harness.executors.slurm.sbatch import Submitter
from harness.executors.slurm.stateless import StatelessSlurmExecutor
from harness.executors.slurm.waits import cause_of_wait, is_routine
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended
from harness.protocol.spec import AttemptSpec
from harness.records import AttemptRecord, Launch

_SECONDS_BETWEEN_SUBMISSIONS = 10  # A job that Slurm could not take is submitted again after this long.
_LOOKS_PER_SECOND = 100  # This limits the reads of attempts' folders, which are on a shared disk.
_FAILED = ("FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "DEADLINE")
_ENDED = (*_FAILED, "COMPLETED", "CANCELLED", "TIMEOUT", "PREEMPTED")


@dataclass
class _Job:
    folder: JobFolder
    request: JobRequest
    cluster: Cluster
    experiment_id: int
    id: str | None = None
    known_since: float = field(default_factory=time.monotonic)
    submission: Future[str] | None = None
    next_submission: float = -math.inf
    next_look: float = -math.inf
    refusal: str | None = None
    last_state: str | None = None  # None once Slurm has forgotten it
    said: str | None = None
    cause: str | None = None  # why it waits
    begun: AttemptFolder | None = None  # the last attempt that it was seen to have begun


class SlurmExecutor(StatelessSlurmExecutor):
    def __init__(self, launch_of: Callable[[int], Launch]) -> None:
        self._launch_of = launch_of
        self._jobs: dict[JobFolder, _Job] = {}
        self._by_attempt: dict[AttemptFolder, _Job] = {}
        self._clusters: dict[object, Cluster] = {}
        self._answers: dict[int, dict[object, Any]] = {}  # what each experiment's submitters have learned from Slurm

    def start(
        self, folder: AttemptFolder, spec: AttemptSpec, launch: Launch, variables: Mapping[str, str], slots: list[str]
    ) -> None:
        """Write the request. It is submitted at the first look, so a scheduler that dies here leaves it to the next."""
        draft = JobFolder(folder.path / f"{JOB}.partial")
        draft.path.mkdir()
        draft.write_request(JobRequest(launch.python, dict(variables), launch.allocation, slots))
        if launch.allocation:
            draft.take(Allocation(launch.allocation).job_id)
        draft.path.rename(folder.path / JOB)

    def _job_of(self, folder: AttemptFolder) -> _Job | None:
        """Return the attempt's job, or None if the attempt was recorded and never started."""
        if folder not in self._by_attempt and (found := JobFolder.of(folder)):
            if found not in self._jobs:
                request = found.read_request()
                slurm = Slurm(request.environment)
                cluster = self._clusters.get(slurm.cluster) or self._clusters.setdefault(slurm.cluster, Cluster(slurm))
                experiment_id = AttemptSpec.read(folder.spec).experiment_id
                self._jobs[found] = _Job(found, request, cluster, experiment_id, cause=found.read_wait())
            self._by_attempt[folder] = self._jobs[found]
        return self._by_attempt.get(folder)

    def is_due(self, folder: AttemptFolder) -> bool:
        job, now = self._job_of(folder), time.monotonic()
        if job is not None:
            if now < job.next_look:
                return False
            job.next_look = now + len(self._jobs) / _LOOKS_PER_SECOND
        return True

    def is_alive(self, folder: AttemptFolder) -> bool:
        """Return whether the attempt is alive. Fence a dead one, so that no later event counts."""
        if (job := self._job_of(folder)) is None:
            return False
        if not has_successor(folder) and not self._has_ended(job, folder):
            return True
        if not has_successor(folder):  # asked again, since the job may have begun one in the meantime
            job.folder.mark("dismissed")  # in case it is requeued by hand
        folder.fence()
        return False

    def _has_ended(self, job: _Job, folder: AttemptFolder) -> bool:
        job.id = job.id or job.folder.read_id()
        is_dismissed = job.folder.has("dismissed")
        if job.folder.has("closed") or job.refusal:
            return True
        if job.submission is not None or (job.id is None and not is_dismissed):
            self._submit(job, folder)
            return False
        if is_dismissed and (claim(folder) or folder.is_fenced()):  # it has not begun, or has been killed
            if job.id and not job.request.allocation:
                job.cluster.cancel(job.id)
            return True
        if job.request.allocation and Allocation(job.request.allocation).is_superseded_by(
            self._launch_of(job.experiment_id)
        ):
            return True
        if job.cause and job.begun != folder and is_claimed(folder):  # The last listing is out of date.
            job.begun, job.known_since = folder, time.monotonic()
            job.cluster.expect_news()
            self._note_wait(job, None)
        listing = job.cluster.jobs_since(job.known_since)
        if job.cluster.fault:
            self._say(job, folder, silence := f"Slurm does not answer: {job.cluster.fault}. Waiting for it.")
            self._note_wait(job, None if is_claimed(folder) else silence)
            return False
        return listing is not None and self._follow(job, folder, listing.get(job.id or ""), is_dismissed)

    def _follow(self, job: _Job, folder: AttemptFolder, listed: ListedJob | None, is_dismissed: bool) -> bool:
        """Act on what Slurm lists of the job, and return whether it has ended."""
        before, job.last_state = job.last_state, listed.state if listed else None
        if listed is None or listed.state in _ENDED or (job.request.allocation and listed.state == "PENDING"):
            return True
        if listed.state != before or listed.state == "COMPLETING":
            job.cluster.expect_news()
        if is_dismissed and listed.state not in ("RUNNING", "COMPLETING") and not job.request.allocation and job.id:
            job.cluster.cancel(job.id, "--state=PENDING")
            job.known_since = time.monotonic()
        cause = cause_of_wait(job.id or "", listed)
        self._say(job, folder, None if is_routine(listed) else cause)
        self._note_wait(job, cause)
        return False

    def _submit(self, job: _Job, folder: AttemptFolder) -> None:
        if job.submission is None and time.monotonic() >= job.next_submission:
            submitter = Submitter(Slurm(job.request.environment), self._answers.setdefault(job.experiment_id, {}))
            job.submission = job.cluster.submit(lambda: submitter.submit(job.folder, AttemptSpec.read(folder.spec)))
        elif job.submission is not None and job.folder.has("dismissed") and job.submission.cancel():
            job.submission = None
        elif job.submission is not None and job.submission.done():
            submission, job.submission = job.submission, None
            try:
                if not job.folder.take(job_id := submission.result()):
                    job.cluster.cancel(job_id)
                job.known_since = time.monotonic()
                job.cluster.expect_news()
                self._say(job, folder, f"Submitted as Slurm job {job.folder.read_id()}.")
                self._note_wait(job, None)
            except SlurmUnreachable as error:
                job.next_submission = time.monotonic() + _SECONDS_BETWEEN_SUBMISSIONS
                self._say(job, folder, cause := f"Slurm cannot take the job now: {error}. Trying again.")
                self._note_wait(job, cause)
            except SlurmRefused as error:
                job.refusal = f"Slurm refuses the job: {error}."

    def _say(self, job: _Job, folder: AttemptFolder, news: str | None) -> None:
        if news is not None and news != job.said:
            job.said = news
            folder.note(news)

    def _note_wait(self, job: _Job, cause: str | None) -> None:
        if cause != job.cause:
            job.cause = cause
            job.folder.note_wait(cause)

    def ask_to_stop(self, folder: AttemptFolder) -> None:
        self._dismiss(folder)
        folder.request_stop()

    def kill(self, folder: AttemptFolder) -> None:
        if self._dismiss(folder):
            folder.fence()

    def _dismiss(self, folder: AttemptFolder) -> bool:
        if job := self._job_of(folder):
            job.folder.mark("dismissed")
            job.cluster.expect_news()
        return job is not None

    def clean_up(self, folder: AttemptFolder, attempt: AttemptRecord) -> Exit:
        if (job := self._by_attempt.pop(folder, None)) is None:
            return Exit(LOST_WITH_THE_SCHEDULER)
        if has_successor(folder):
            return Exit(ending=silent_ending(folder), has_successor=True)
        del self._jobs[job.folder]
        if job.id and job.last_state == "PENDING" and not job.request.allocation:
            job.cluster.cancel(job.id, "--state=PENDING")  # it was requeued, and its old tasks have done the rest
        if job.refusal:
            return Exit(ending=Ended("broken", job.refusal))
        has_begun = bool(AttemptSpec.read(folder.spec).nodes)
        if attempt.asked_to_stop_at is not None:
            return Exit(ending=Ended("paused"))
        if job.request.allocation:
            is_current = self._launch_of(job.experiment_id).allocation == job.request.allocation
            is_ending = was_signalled(folder) or not job.folder.has("closed")
            ending = silent_ending(folder) if has_begun or job.folder.has("closed") else Ended("paused")
            return Exit(
                ending=ending, why_paused=f"Slurm job {job.id} is ending." if is_current and is_ending else None
            )
        return self._exit_of(job, folder, has_begun, attempt.outcome is not None)

    def _exit_of(self, job: _Job, folder: AttemptFolder, has_begun: bool, has_an_outcome: bool) -> Exit:
        state = job.last_state
        # If Slurm has forgotten the job, its files must show a cancellation: any other stop leads to a new run.
        seems_cancelled = was_signalled(folder) or has_an_outcome or not job.folder.log.exists()
        is_cancelled = state == "CANCELLED" or (state is None and seems_cancelled and not job.folder.has("unrequeued"))
        if is_cancelled and not job.folder.has("closed"):
            fix = f"To go on: harness experiment activate {job.experiment_id}"
            return Exit(
                ending=Ended("paused"), why_paused=f"Slurm job {job.id} was cancelled, so this is paused. {fix}"
            )
        if state in ("TIMEOUT", "PREEMPTED"):
            return Exit(ending=Ended("paused", f"Slurm ended job {job.id} as {state}, which spends no restart."))
        if not has_begun and state in ("FAILED", "COMPLETED", None):
            said = job.folder.log.read_text(errors="replace").strip() if job.folder.log.exists() else ""
            cause = said.rpartition("\n")[2] or "Its node must be able to write to HARNESS_HOME."
            return Exit(ending=Ended("broken", f"Slurm job {job.id} could not start. {cause}"))
        if state in _FAILED and not was_signalled(folder):
            fix = "Ask for more with --mem in slurm.sbatch_args. " if state == "OUT_OF_MEMORY" else ""
            return Exit(ending=Ended("failed", f"Slurm job {job.id} ended as {state}. {fix}See {job.folder.log}."))
        return Exit(ending=silent_ending(folder))

    def flush(self) -> bool:
        return any([cluster.flush() for cluster in self._clusters.values()])  # noqa: C419 (each has to be called)

    def has_caught_up(self) -> bool:
        return all(job.last_state or job.cluster.fault for job in self._jobs.values())

    def close(self) -> None:
        for cluster in self._clusters.values():
            cluster.close()
