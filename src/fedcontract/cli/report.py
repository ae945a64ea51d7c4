"""`fedcontract report`: a page that tells a site's officer what the site has done."""

from __future__ import annotations

import argparse
import datetime
import os
import pathlib

from fedcontract.audit.policy import Policy

SUMMARY = "write an HTML page of this site's studies: what was read, what left, and what it refused"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    add, path = parser.add_argument, pathlib.Path
    add("site", type=path, metavar="SITE", help="the site's TOML file, or a client's work folder")
    add("--output", type=path, default=path("report.html"), metavar="FILE", help="(%(default)s)")
    add("--policy", type=path, metavar="FILE", help="with a work folder: the client's policy")
    add("--since", type=_day, metavar="YYYY-MM-DD", help="leave out all before this day, in UTC")


def run(options: argparse.Namespace) -> None:
    """Read the work folder, and write the page."""
    from fedcontract.deploy.site.settings import Settings
    from fedcontract.display.site_page.page import SitePage

    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    if options.output.suffix.lower() not in (".html", ".htm"):  # It must not replace a site's file.
        raise ValueError(f"The page's name must end in .html, and {options.output} does not.")
    if options.site.is_dir():
        folder, policy = options.site, options.policy and Policy.from_toml(options.policy)
    elif options.policy:
        raise ValueError("A site's file has its own policy. Give --policy only with a work folder.")
    else:
        settings = Settings.read(options.site)
        folder, policy = settings.work_dir, settings.policy
    SitePage(folder, policy, options.since).write(options.output)
    print(f"The page is in {options.output}")


def _day(text: str) -> datetime.datetime:
    try:
        day = datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a day such as 2027-01-31") from None
    return datetime.datetime.combine(day, datetime.time(), datetime.UTC)
