"""A standing server with mutual TLS, its sites in threads, and its analysts."""

from deploy.support import Federation

import fedcontract as fc


class Consortium(Federation):
    """Ends all that it has started, and the analysts' connections."""

    def __init__(self, folder, **options):
        super().__init__()
        self.folder, self.authority = folder, fc.deploy.Authority(folder / "certs")
        self._options = {
            "credentials": self.authority.issue_server(["127.0.0.1"]),
            "work_dir": folder / "server",
        } | options
        self._analysts = {}
        self.serve(**self._options)

    def restart(self):
        self.server.close()
        self.serve(self.server.address, **self._options)

    def enrol(self, data, **options):
        for site, own in data.items():
            credentials = self.authority.issue_client(site)
            self.join({site: own}, credentials=credentials, work_dir=self.folder / site, **options)

    def analyst(self, name):
        if name not in self._analysts:
            self._analysts[name] = self.authority.issue_analyst(name)
        return self._analysts[name]

    def connect(self, analyst="ann", address=None, **options):
        address, credentials = address or self.server.address, self.analyst(analyst)
        return self.enter_context(fc.deploy.connect(address, credentials=credentials, **options))

    def studies(self):
        return {study.name: study for study in self.server.status().studies}
