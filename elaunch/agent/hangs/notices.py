"""How findings reach the event log."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from elaunch.agent.companion import LocalRound
from elaunch.metrics import events

if TYPE_CHECKING:
    from elaunch.agent.session import Session


def publish(session: "Session", round: LocalRound, name: str, facts: Mapping[str, Any]) -> None:
    metadata = {"run_id": session.settings.job_id, "round": round.number, **facts}
    event = events.Event(name, events.EventSource.AGENT, int(time.time() * 1000), metadata)
    events.record(event, session.spec.event_log_handler)
