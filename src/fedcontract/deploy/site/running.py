"""A site that serves one server after another, by its file as that is now."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import threading
import time
from pathlib import Path

from fedcontract import toml_files
from fedcontract.deploy.client import check_budget_can_hold, own_id
from fedcontract.deploy.connection import Connection
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.participation import work_folder
from fedcontract.deploy.participation.client_context import ClientContext, Rules
from fedcontract.deploy.participation.client_loop import ClientLoop, Replaced
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.site.checking import as_json, changes
from fedcontract.deploy.site.requests import RequestFolder
from fedcontract.deploy.site.settings import LAST_LINE, Settings, seems_cut_short
from fedcontract.deploy.site.sources import LatestVersion, imported

# The start of a file is often valid TOML with fewer rules, so a change counts once it has lasted.
_QUIET_SECONDS = 1.0
_AFTER_DISMISSAL_SECONDS = 2.0
_AFTER_REFUSAL_SECONDS = 10.0

_log = logging.getLogger("fedcontract")


def run_site(file: str | os.PathLike[str], stop: threading.Event | None = None) -> None:
    """Serve a federation by the settings in a TOML file, until `stop` is set.

    The site follows changes to the file, and outlasts its server. `docs/reference/site.md` has each
    setting.
    """
    site, stop = _Site(Path(file).absolute()), stop or threading.Event()
    while not stop.is_set():
        stop.wait(site.serve(stop))


def ready(settings: Settings) -> tuple[Credentials | None, dict[str, LatestVersion]]:
    """Check all that a site needs besides its file, and import its code. No data is read."""
    credentials = Credentials.load(settings.credentials) if settings.credentials else None
    own_id(settings.client_id, credentials)
    check_budget_can_hold(settings.policy, settings.work_dir, share_errors=False)
    if settings.policy.has_budget and not (settings.names_work_dir or settings.work_dir.exists()):
        work_folder.refuse_a_second_budget(settings.work_dir)
    for module in settings.modules:
        imported(module, settings.folder)
    for name, source in settings.data.items():
        if source.path is not None and not source.path.is_file():
            raise FileNotFoundError(f"There is no file {source.path}, for the data set {name}.")
    return credentials, {x: LatestVersion(y, settings.folder) for x, y in settings.data.items()}


class _Site:
    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.Lock()
        self._seen = self._adopted = toml_files.contents(file)
        self._problem = ""
        self._settings = settings = Settings.parse(self._seen, file)
        self._credentials, self._data = ready(settings)
        _log.info("The work folder is %s", settings.work_dir)
        self._context = ClientContext.open(
            settings.work_dir,
            settings.client_id,
            self._current_rules,
            policy=settings.policy,
            max_payload_bytes=Limits().max_payload_bytes,
        )
        self._loop = ClientLoop(self._context, wants_offers=True)
        self._enact(settings, self._seen)

    def serve(self, stop: threading.Event) -> float:
        """Serve over one connection, and return how long to wait before the next."""
        self._refresh()
        loop, dialled = self._loop, self._dialling()
        address, self._context.credentials = dialled

        def should_end() -> bool:
            self._refresh()  # So that a mistake is reported at once, and not at the next task.
            return stop.is_set() or (not loop.is_connected and self._dialling() != dialled)

        client_id = self._settings.client_id
        try:
            loop.run(Connection(address, dialled[1], client_id, Limits(), None), should_end)
        except (ConnectionError, PermissionError) as error:
            # At first it is a mistake in the setup. Later, a certificate may yet be renewed.
            if isinstance(error, Replaced) or not loop.has_connected:
                raise
            _log.warning("%s\n  The site will try again.", error)
            return _AFTER_REFUSAL_SECONDS
        return _AFTER_DISMISSAL_SECONDS if self._dialling() == dialled else 0

    def _dialling(self) -> tuple[str, Credentials | None]:
        return self._settings.address, self._credentials

    def _current_rules(self) -> Rules:
        self._refresh()
        if self._problem:
            raise TaskRefused("This site cannot use its own settings. Its log has the cause.")
        return self._rules

    def _refresh(self) -> None:
        """Follow the file. The old rules may be the looser ones, so a broken file stops work."""
        with self._lock:
            problem = ""
            try:
                while (contents := self._contents()) != self._seen:
                    self._seen = contents
                    time.sleep(_QUIET_SECONDS)
                if contents != self._adopted:
                    self._adopt(contents)
            except Exception as error:  # Whatever it is, the rules are not known.
                if (problem := str(error) or repr(error)) != self._problem:
                    _log.error("The site refuses all work until this is put right. %s", problem)
            self._problem = problem

    def _contents(self) -> bytes:
        """Some editors move the file away while they save it."""
        try:
            return toml_files.contents(self._file)
        except OSError:
            time.sleep(0 if self._problem else _QUIET_SECONDS)
            return toml_files.contents(self._file)

    def _adopt(self, contents: bytes) -> None:
        old, new = self._settings, Settings.parse(contents, self._file)
        if seems_cut_short(contents, self._adopted):
            raise ValueError(
                f"{self._file} seems cut short, since it has lost its last settings. "
                f"If that is meant, end it with the line {LAST_LINE}"
            )
        if (new.work_dir, new.client_id) != (old.work_dir, old.client_id):
            raise ValueError(f"{self._file} has another work_dir or id, which needs a restart.")
        credentials, data = ready(new)
        if new.credentials != old.credentials:
            self._credentials = credentials
        same = {x: self._data[x] for x in data if old.data.get(x) == new.data[x]}
        self._data = data | same
        self._enact(new, contents)
        news = changes(old.policy, new.policy, ". Now")
        _log.info("The site has read %s again%s.", self._file, news)

    def _enact(self, settings: Settings, contents: bytes) -> None:
        context = self._context
        approve = functools.partial(
            RequestFolder(settings.work_dir).approval_of,
            settings=settings,
            logbook=context.logbook,
        )
        context.logbook.write(
            "settings",
            sha256=hashlib.sha256(contents).hexdigest(),
            policy=as_json(settings.policy),
            approval=as_json(settings.approval),
        )
        if context.archive is not None:
            context.archive.max_bytes = settings.max_archive_bytes
        self._rules = Rules(settings.policy, self._data, settings.default_data, approve)
        self._settings, self._adopted = settings, contents
