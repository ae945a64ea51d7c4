"""Who says what in a play or a transcript. Run this file to list the speakers of a text.

A speech starts with `NAME:`, and its words follow on that line or the next ones. Either each speech
is one line, or a blank line comes before each. What stands above the first speech is a title.
"""

import re
import sys
import unicodedata
from pathlib import Path

# A name of up to five words, perhaps an "(aside)", and a colon that is not in "10:30" or "http://".
START = re.compile(r"(?P<name>\w[^\s:(]*(?: [^\s:(]+){0,4}) ?(?:\(.*?\))?:(?![\d/]) ?(?P<words>.*)")


def read_speeches(path):
    """Each speaker's speeches in their order, by the speaker's name in capitals."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8. Save it with that encoding.") from None
    lines = [" ".join(line.split()) for line in unicodedata.normalize("NFC", text).split("\n")]
    starts = find_starts(lines)
    speeches = {}
    for (first, start), end in zip(starts.items(), [*starts, None][1:], strict=True):
        if words := "\n".join(filter(None, [start["words"], *lines[first + 1 : end]])):
            speeches.setdefault(start["name"].upper(), []).append(words)
    if len(speeches) < 2:
        raise ValueError(
            f"Expected several speakers in {path} but found {list(speeches) or 'none'}. "
            "Start each speech with a name and a colon, after a blank line."
        )
    return speeches


def find_starts(lines):
    """The match of each line that starts a speech, by the line's index."""
    starts = {i: match for i, line in enumerate(lines) if (match := START.fullmatch(line))}
    first = min(starts, default=len(lines))
    nameless = [i for i in range(first, len(lines)) if lines[i] and i not in starts]
    if nameless:
        # Speeches have several lines, and one such as "Come, sir: away" only looks like a start.
        inner = {i: starts.pop(i)["name"] for i in list(starts) if i > first and lines[i - 1]}
        names = {match["name"] for match in starts.values()}
        for i, name in inner.items():
            if name in names or (name.isupper() and len(name) > 1):
                problem = f"seems to start a speech, but line {nameless[0] + 1} has no name"
                raise doubt(lines, i, problem, "So put a blank line before each speech.")
        for i in nameless:
            if not lines[i - 1] and (
                re.search(r":(?![\d/])", lines[i]) or lines[i].rstrip(".") in names
            ):
                way_out = "Start it with NAME:, or remove the blank line above it."
                raise doubt(lines, i, "may start a speech or continue one", way_out)
    speakers = [match["name"].upper() for match in starts.values()]
    if speakers[1:] and speakers[0] not in speakers[1:] and starts[first]["words"]:
        way_out = "Delete a title. In a speech, move the words to the line below the name."
        raise doubt(lines, first, "may be a title or someone's only speech", way_out)
    return starts


def doubt(lines, index, problem, way_out):
    return ValueError(f"Line {index + 1}, {lines[index][:40]!r}, {problem}. {way_out}")


if __name__ == "__main__":
    try:
        for speaker, own in read_speeches(sys.argv[1]).items():
            print(f"{speaker}: {len(own)} speeches, {len(' '.join(own).split())} words")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
