import html.parser

import pytest
from IPython.core.formatters import DisplayFormatter


class Page(html.parser.HTMLParser):
    """The tags and the pieces of text in what a notebook would show for an object."""

    def __init__(self, value):
        super().__init__()
        self.tags, self.texts = set(), []
        self.html = DisplayFormatter().format(value)[0]["text/html"]
        self.feed(self.html)
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def shown():
    return Page
