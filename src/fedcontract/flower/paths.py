"""The other modules from which Flower's programs import names that live elsewhere here."""

from __future__ import annotations

import sys
from types import ModuleType

from fedcontract.flower import app, client, clientapp, common, server, serverapp
from fedcontract.flower.missing import explain_missing

# By the module that has the names, the paths that offer them too. A parent precedes its children.
_PATHS = {
    app: """
        app.message.array app.message.arrayrecord app.message.configrecord app.message.context
        app.message.message app.message.metricrecord app.message.recorddict app.message_type
        app.user_config common.context common.message
    """,
    client: "client.client_app",
    client.mod: "client.mod.centraldp_mods client.mod.localdp_mod",
    clientapp.mod: "clientapp.mod.comms_mods",
    common: """
        common.record common.record.array common.record.arrayrecord common.record.configrecord
        common.record.metricrecord common.record.recorddict
    """,
    common.logger: "supercore supercore.logger",
    common.recorddict_compat: "compat compat.common compat.common.recorddict_compat",
    server.strategy: """
        server.strategy.fedadagrad server.strategy.fedadam server.strategy.fedavgm
        server.strategy.fedmedian server.strategy.fedtrimmedavg server.strategy.fedyogi
        server.strategy.krum
    """,
    serverapp: """
        server.grid server.grid.grid serverapp.grid serverapp.grid.grid serverapp.server_app
    """,
    None: "server.workflow serverapp.strategy.fedxgb_bagging serverapp.strategy.fedxgb_cyclic",
}


def add_paths() -> None:
    """Register those modules. One that is asked for a name that is not offered says why."""
    for source, paths in _PATHS.items():
        names = {name: getattr(source, name) for name in getattr(source, "__all__", ())}
        for path in (f"{__package__}.{path}" for path in paths.split()):
            sys.modules[path] = module = ModuleType(path)
            vars(module).update(names, __getattr__=explain_missing(path))
            parent, _, name = path.rpartition(".")
            if source is not None:
                # Python imports a module only from a package, which is whatever has a `__path__`.
                vars(sys.modules[parent]).setdefault("__path__", [])
                setattr(sys.modules[parent], name, module)
