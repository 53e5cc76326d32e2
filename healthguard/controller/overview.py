"""The controller's own state, for `status`."""

from itertools import islice

from healthguard import __version__
from healthguard.controller.controller import Controller
from healthguard.model.status import ControllerStatus, NotifierStatus, SchedulerStatus

MAX_TARGETS = 100


def overview(controller: Controller) -> ControllerStatus:
    planner = controller.core.planner
    jobs_errors = {name: link.error for name, link in controller.job_reconcilers.items()}
    return ControllerStatus(
        version=__version__,
        cluster=planner.options.cluster,
        mode=controller.mode,
        time=controller.clock(),
        managed=planner.fleet_size,
        out=len(planner.out),
        max_out=planner.limit,
        over_limit=planner.over_limit,
        paused=planner.paused,
        pause=controller.core.commands.pause,
        rules=len(controller.core.engine.rules),
        policy_error=controller.policy_error,
        store_error=controller.committer.error,
        schedulers=[
            SchedulerStatus(name, link.error, link.write_error, link.pending, jobs_errors.get(name))
            for name, link in controller.reconcilers.items()
        ],
        notifiers=_notifiers(controller),
        failing_targets=len(controller.failing_targets),
        target_errors=dict(islice(controller.failing_targets.items(), MAX_TARGETS)),
        unrouted=sorted(
            {one.node or one.subject for some in controller.core.incidents.unrouted.values() for one in some}
        ),
    )


def _notifiers(controller: Controller) -> list[NotifierStatus]:
    """The heartbeat is listed with them."""
    errors, pulse = controller.stats.refresh_errors, controller.stats.pulse
    channels = [
        NotifierStatus(one.channel, one.pending, one.delivered, one.refused, errors.get(one.channel) or one.last_error)
        for one in controller.dispatcher.status()
    ]
    return channels + ([NotifierStatus("heartbeat", 0, pulse.calls, 0, pulse.error)] if pulse else [])
