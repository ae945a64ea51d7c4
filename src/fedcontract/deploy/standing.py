"""What a standing server offers to analysts, beside what every server offers to sites."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.analysts.service import CallService
from fedcontract.deploy.serving.authentication import Authenticator
from fedcontract.deploy.serving.site_pool import SitePool
from fedcontract.deploy.studies.service import StudyService


class AnalystServices:
    """The services for notebooks and for submitted studies, whose files are in `work_dir`."""

    # The most requests of analysts that hold a thread of the server at once.
    most_requests = 256

    def __init__(self, pool: SitePool, authenticator: Authenticator, work_dir: Path) -> None:
        self.handlers: list[Any] = []
        with contextlib.ExitStack() as opened:
            calls = opened.enter_context(contextlib.closing(CallService(pool, authenticator)))
            self.handlers.append(calls.handler())
            self._studies = StudyService(pool, authenticator, work_dir / "studies")
            opened.callback(self._studies.close)
            self.handlers.append(self._studies.handler())
            self.close = opened.pop_all().close

    def submitted(self) -> list[pb.StudyStatus]:
        """The status of each submitted study, whether it is running or not."""
        return self._studies.statuses()
