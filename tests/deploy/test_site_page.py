"""The page that tells a site's officer what the site has done."""

import argparse
import base64
import gzip
import hashlib
import html.parser
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from deploy.contracts import clients, secure_total, total, vector_of
from deploy.standing_sites import EXACT, NOISY, UNASKED, age_total
from deploy.support import events, eventually

import fedcontract as fc
from fedcontract.cli import report
from fedcontract.deploy.participation import activity
from fedcontract.deploy.participation.log_files import LogFiles
from fedcontract.executors.remote import QuorumError

OLD = Path(__file__).with_name("saved") / "log_without_studies"


class Page(html.parser.HTMLParser):
    """The page that the command writes: its elements, and its text with single spaces."""

    def __init__(self, site, *flags):
        super().__init__()
        path = site.parent / "report.html"
        report.configure(parser := argparse.ArgumentParser())
        report.run(parser.parse_args(map(str, [site, "--output", path, *flags])))
        self.source, self.elements, self._texts = path.read_text(encoding="utf-8"), [], []
        self.feed(self.source)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self._texts.append(" " * (tag != "bdi"))

    def handle_data(self, data):
        self._texts.append(data)


def line(event, day=1, **facts):
    return json.dumps({"event": event, "time": f"2027-01-{day:02}T10:00:00+00:00", **facts}) + "\n"


def folder_with(tmp_path, *lines):
    (folder := tmp_path / "work").mkdir()
    (folder / "log.jsonl").write_text("".join(lines))
    return folder


def test_a_sites_file_gives_who_asked_what_was_read_and_each_decision(
    federation, open_site, notebook
):
    site = open_site('columns = { Alter = "age" }\n')
    site.table.write_text("Alter,sex\n30,M\n40,F\n50,M\n")
    first = notebook(name="first <look>")
    call = federation.threads.submit(EXACT, first.clients)
    (request,) = eventually(site.approvals.waiting)
    assert "local asked to read age from the data set ward" in Page(site.file).text
    by = site.approvals.approve(request.id).by
    assert call.result() == EXACT(notebook(name="second").clients) == 120

    call = federation.threads.submit(age_total, notebook(name="third").clients)
    site.approvals.reject(eventually(site.approvals.waiting)[0].id, "No ethics vote.")
    assert call.exception()
    text = Page(site.file).text
    assert "3 studies 2 rounds run" in text and "Waiting for" not in text
    assert "first <look> Who asked local" in text and "set no privacy budget" in text
    assert text.count("From the data set ward: age (Alter in the file)") == 2
    assert text.count(f"Approved by {by} on") == 2  # One approval holds for both studies.
    assert "Reason: No ethics vote." in text and "What was read Nothing What left Nothing" in text


def test_a_clients_work_folder_gives_its_bytes_ways_and_refusals(federation, tmp_path):
    @fc.federated_computation(clients(np.int32))
    def each(numbers):
        return numbers

    server = federation.serve()
    federation.start("north", vector_of(1), work_dir=(work := tmp_path / "north"))
    federation.start("south", vector_of(2))
    server.wait_for(2)
    secure_total(server.clients)
    with pytest.raises(QuorumError):
        each(server.clients)
    eventually(lambda: events(work, "refused"))

    text, sent = Page(work).text, sum(x["bytes"] for x in events(work, "sent"))
    assert f"{sent:,} bytes in 1 round Masked" in text and "Gaps in the record" not in text
    assert "Values would have left without being combined" in text and "1 refused" in text
    assert "policy was not given" in text
    (kept,) = work.glob("archive/contracts/*.pb")
    kept.write_bytes(fc.framework.serialize_computation(total).SerializeToString())
    assert "cannot say how these values left" in Page(work).text


def test_the_budget_is_the_ledgers_even_without_a_log(federation, tmp_path):
    @fc.federated_computation(clients(fc.SequenceType(np.float32)))
    def count(readings):
        own = fc.sequence_record_sum(readings, lambda _: 1.0, clip=1, noise_multiplier=5)
        return fc.federated_sum(own)

    (file := tmp_path / "policy.toml").write_text("max_epsilon = 3.0\ndelta = 1e-6")
    policy, work = fc.audit.Policy.from_toml(file), tmp_path / "north"
    federation.serve()
    count(federation.join({"north": np.ones(9, np.float32)}, policy=policy, work_dir=work))
    status, text = fc.deploy.budget_status(work, policy), Page(work, "--policy", file).text
    spent = f"{status.used:.1%} of the budget is used. Epsilon is {status.epsilon:.4g} of at most 3"
    assert spent in text and f"cost an epsilon of {status.epsilon:.4g}" in text
    assert "Totals over records, with noise added here." in text
    eventually(lambda: events(work, "receipt"))
    (work / "log.jsonl").unlink()
    text = Page(work, "--policy", file).text
    assert spent in text and "The log lacks 1 of the 1 round" in text


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("</bdi></title><script>alert(1)</script>", None),
        ("\"'><img src=x onerror=alert(1)>&amp;", None),
        ("{{ 7 * 7 }}{% raw %}", None),
        ("Zürich מרכז", None),
        ("safe\u202egnp.\u2066\x1b[2J\0\ud800", r"safe\u202egnp.\u2066\x1b[2J\x00\ud800"),
    ],
    ids=["tags", "quotes", "template", "letters", "controls"],
)
def test_names_and_messages_stay_text(tmp_path, said, shown):
    def page(word):
        fields = "study study_name analyst name data_set request by reason rule message type file"
        facts = {field: f"{field}={word};" for field in fields.split()}
        facts |= {"contract": word, "columns": [word], "own_columns": {word: f"own={word};"}}
        kinds = "round", "sent", "approved", "waiting", "refused", "failed", "kept"
        lines = (
            line(kind, day, types=[word], bytes=1, **facts) for day, kind in enumerate(kinds, 1)
        )
        (parent := tmp_path / str(len(word))).mkdir()
        return Page(folder_with(parent, *lines))

    plain, odd = page("a"), page(said)
    assert odd.elements == plain.elements
    assert odd.text.count(f"={shown or said};") == plain.text.count("=a;") > 12
    assert odd.source.replace("\n", "").isprintable()


def test_the_page_can_run_and_load_nothing(tmp_path):
    page = Page(shutil.copytree(OLD, tmp_path / "work"))
    style = page.source.partition("<style>")[2].partition("</style>")[0]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    (policy,) = (x["content"] for _, x in page.elements if "http-equiv" in x)
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}';")
    assert not any(tag == "script" or {"src", "style"} & set(x) for tag, x in page.elements)
    links = {x["href"] for _, x in page.elements if "href" in x}
    assert links and links <= {f"#{x['id']}" for _, x in page.elements if "id" in x}


def test_an_errors_text_stays_in_the_log(tmp_path):
    failed = line("failed", type="ValueError", message="Bad row: Ada", traceback="Ada")
    page = Page(folder_with(tmp_path, failed))
    assert "The error was ValueError" in page.text and "Ada" not in page.source


def test_a_log_from_before_studies_gives_an_honest_page(tmp_path):
    text = Page(shutil.copytree(OLD, tmp_path / "work")).text
    assert "Use of data at north" in text and "Who asked Not recorded" in text
    assert "What was read Not recorded" in text and "321 bytes in 3 rounds" in text
    assert "Ran for 2 rounds, 1 Jan 2027, 02:33, and sent 12 B." in text
    assert "The log gives their types as masked int64." in text
    assert "Values would have left without being combined" in text
    assert "cannot tell what is spent" in text


def test_rotated_copied_and_cut_files_count_each_line_once(tmp_path):
    sent = [line("sent", day, bytes=10**day, contract="c") for day in range(1, 6)]
    folder = folder_with(tmp_path, *sent[3:], sent[0][:30], "\n[]\n", line("round", contract=[1]))
    (folder / "log.jsonl.bak").write_text(sent[3])
    (folder / "log.jsonl.1").write_text(sent[2] + line("sent", bytes="7"))
    (folder / "log.jsonl.2.gz").write_bytes(gzip.compress("".join(sent[:2]).encode())[:-4])
    (folder / "log.jsonl.3.zst").write_bytes(b"\x28\xb5\x2f\xfd")
    text = Page(folder).text
    assert "111,110 bytes" in text and "3 lines of the log could not be read" in text
    assert "not to their end: log.jsonl.2.gz, log.jsonl.3.zst." in text
    assert "110,000 bytes" in Page(folder, "--since", "2027-01-04").text


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(activity, "MOST_ENTRIES", 20)
    facts = [{"study": str(n), "contract": str(n), "rule": str(n)} for n in range(1500)]
    lines = (line(kind, bytes=1, **each) for each in facts for kind in ("sent", "refused"))
    folder = folder_with(tmp_path, *lines)
    tracemalloc.start()
    try:
        activity.Activity(LogFiles(folder))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (folder / "log.jsonl").stat().st_size / 3
    text = Page(folder).text
    assert "1.5 kB left the site 1,500 refused" in text and "All further studies" in text


def test_mistakes_are_named_and_replace_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="No site has run in"):
        Page(tmp_path)
    folder = folder_with(tmp_path, line("connected"))
    with pytest.raises(ValueError, match=r"must end in \.html"):
        Page(folder, "--output", folder / "log.jsonl")


def test_values_that_a_budget_let_pass_are_shown(open_site, notebook):
    site = open_site(UNASKED + "[policy]\nmax_epsilon = 5\ndelta = 1e-6\n")
    site.table.write_text("age\n30\n40.5\n50.5\n")
    for _ in range(2):  # The second study gets the records that the first has made.
        NOISY(notebook(schema=fc.Schema({"age": "integer"})).clients)
    assert Page(site.file).text.count("did not fit the study: age in 2 records.") == 2
