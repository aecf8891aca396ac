"""What holds of an engine between any two events. The tests check it after each."""

from hetsched.core.queues import MAX_QUEUED
from hetsched.execution.engine.engine import Engine
from hetsched.execution.jobs.states import DIVIDED, DONE, ENQUEUED, GRANTED, READY
from hetsched.execution.jobs.tasks import Task


def validate(engine: Engine) -> None:
    """Raise `AssertionError` if the tasks, the queues and the arrays disagree. Needs the lock."""
    if engine.is_recovering:
        return  # the scheduler has been dropped
    for task in engine.pending.values():
        assert task.state < DONE and not task.done, f"{_named(task)} is pending"
        _validate_order(task)
        if task.state <= READY:
            assert task.grant is None and task.placed is None, f"{_named(task)} has a place"
        assert task.group is None or task.state in (READY, DIVIDED), (
            f"{_named(task)} is with the policy"
        )
        assert task.state is ENQUEUED or not task.enqueued_on, f"{_named(task)} is with a driver"
    for id, queue in engine.broker.scheduler.queues.items():
        jobs = [grant.job for grant in queue.grants]
        assert len(jobs) <= MAX_QUEUED, f"{id} has {len(jobs)} jobs"
        assert len(jobs) < 2 or all(job.pipelined for job in jobs), f"{id} is held and shared"
        assert not jobs or not any(q.grants for q in queue.rivals), f"{id} runs beside a rival"
        assert not jobs or abs(queue.seconds - sum(job.seconds for job in jobs)) < 1e-6
        for job in jobs:
            assert isinstance(job, Task) and engine.pending.get(job.id) is job
            assert job.state in (GRANTED, ENQUEUED), f"{_named(job)} is in the queue of {id}"
    for id, pipeline in engine.pipelines.items():
        for launch in list(pipeline.in_flight):
            assert launch.state >= ENQUEUED and launch.enqueued_on == id, _named(launch)


def _validate_order(task: Task) -> None:
    """What follows it has a place only behind it, and its arrays name no task that has ended."""
    for follower in task.followers:
        if (grant := follower.grant) is not None:
            behind = grant.device is not None and grant.device.id == task.enqueued_on
            assert behind, f"job {follower.id} has overtaken {_named(task)}"
    for use in task.managed:
        for user in filter(None, (use.region.writer, *use.region.readers)):
            assert user.state < DONE, f"an array still waits for {_named(user)}"


def _named(task: Task) -> str:
    return f"job {task.id} ({task.name}, {task.state.name})"
