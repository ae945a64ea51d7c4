"""A diagram says what runs where, and what crosses."""

import itertools
from pathlib import Path
from xml.etree import ElementTree

import keras
import numpy as np
import pytest

import fedcontract as fc

SVG = "{http://www.w3.org/2000/svg}"
FLOATS = fc.FederatedType(np.float32, fc.CLIENTS)
AT_SERVER = fc.FederatedType(np.float32, fc.SERVER)


def cards(svg):
    """Each card's rectangle and its text elements, from left to right."""
    groups = ElementTree.fromstring(svg).findall(f"{SVG}g")
    found = [(group.find(f"{SVG}rect"), group.findall(f"{SVG}text")) for group in groups]
    return sorted(found, key=lambda card: float(card[0].get("x")))


def lane(svg, name):
    """The words on each card of a lane, or of the band between the two, from left to right."""
    _, server, clients = (box_of(x) for x in ElementTree.fromstring(svg).findall(f"{SVG}rect"))
    top, bottom = {
        "server": server[1::2],
        "between": (server[3], clients[1]),
        "clients": clients[1::2],
    }[name]
    inside = [texts for frame, texts in cards(svg) if top <= box_of(frame)[1] <= bottom]
    return [[text.text for text in texts] for texts in inside]


def box_of(rectangle):
    x, y, width, height = (float(rectangle.get(name)) for name in ("x", "y", "width", "height"))
    return x, y, x + width, y + height


def drawn(function, *types):
    return fc.display.to_svg(fc.federated_computation(function, *types))


@pytest.fixture(scope="module")
def fed_avg():
    def model_fn():
        layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
        return keras.Sequential([keras.Input([784]), *layers])

    optimizer = fc.learning.optimizers.build_sgdm(0.1)
    return fc.display.to_svg(fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer))


def add(left, right):
    return left + right


@pytest.mark.parametrize(
    ("function", "dtype", "crossing"),
    [
        (fc.federated_sum, np.float32, ["sum", "4 B", "x", "float32"]),
        (fc.federated_min, (np.int32, [500]), ["min", "2 kB", "x", "int32[500]"]),
        (fc.federated_max, np.int64, ["max", "8 B", "x", "int64"]),
        (lambda x: fc.federated_secure_sum(x, 9), np.int64, ["secure sum", "8 B", "x", "int64"]),
        (fc.federated_collect, np.str_, ["as it is", "size varies", "x", "str"]),
        (fc.federated_collect, [np.str_, np.int32], ["as it is", "≥ 4 B", "x", "2 tensors"]),
        (fc.federated_which, np.bool_, ["flag", "1 B", "x", "bool"]),
        (
            lambda x: fc.federated_aggregate(x, 0.0, add, add, lambda total: total),
            np.float32,
            ["custom aggregate", "4 B", "x", "float32"],
        ),
    ],
)
def test_each_way_up_is_named_with_its_types_and_size(function, dtype, crossing):
    svg = drawn(lambda x, unused: function(x), fc.FederatedType(dtype, fc.CLIENTS), AT_SERVER)
    assert lane(svg, "between")[-1] == crossing


def test_two_passes_show_in_order_with_each_function_in_its_lane():
    def halve(total):
        return total / 2

    def centre(x, middle):
        return x - middle

    def two_passes(x):
        middle = fc.federated_broadcast(fc.federated_map(halve, fc.federated_sum(x)))
        return fc.federated_max(fc.federated_map(centre, (x, middle)))

    svg = drawn(two_passes, FLOATS)
    assert [card[0] for card in lane(svg, "between")] == ["sum", "broadcast", "max"]
    assert lane(svg, "server") == [["runs", "1 step", "halve", "1"], ["returns", "float32"]]
    assert lane(svg, "clients") == [["takes", "float32"], ["runs", "1 step", "centre", "1"]]


def test_a_broadcast_that_is_only_returned_does_not_cross():
    svg = drawn(lambda x: fc.federated_broadcast(x), AT_SERVER)
    assert lane(svg, "between") == []
    assert lane(svg, "clients") == [["returns", "float32"]]


def test_a_value_that_nothing_uses_does_not_cross():
    pair = fc.FederatedType({"used": np.int32, "private": np.float64}, fc.CLIENTS)
    svg = drawn(lambda x: fc.federated_sum(x).used, pair)
    assert lane(svg, "between") == [["sum", "4 B", "used", "int32"]]


def test_many_values_are_summarised_with_the_largest_first():
    many = fc.FederatedType({f"x{n}": (np.float32, [n]) for n in range(1, 101)}, fc.CLIENTS)
    (card,) = lane(drawn(lambda x: fc.federated_sum(x), many), "between")
    assert card[:4] == ["sum", "20.2 kB", "x100", "float32[100]"]
    assert card[-2:] == ["float32[94]", "and 93 more"]


def test_a_long_computation_says_how_much_is_not_drawn():
    def repeated(total, x):
        for _ in range(30):
            total = fc.federated_sum(fc.federated_map(add, (x, fc.federated_broadcast(total))))
        return total

    svg = drawn(repeated, AT_SERVER, FLOATS)
    assert len(lane(svg, "between")) == 16
    assert lane(svg, "clients")[-1] == ["not drawn", "22 more exchanges"]


def test_a_round_of_fed_avg_sends_the_model_down_and_its_change_up(fed_avg):
    down, up = lane(fed_avg, "between")
    assert down[:4] == ["broadcast", "407 kB", "state.global_model_weights.trainable", "4 tensors"]
    assert up[:2] == ["sum", "407 kB"] and "update" in up[2] and up[3] == "4 tensors"
    assert sum(len(texts) for _, texts in cards(fed_avg)) < 80


def test_the_readme_shows_what_crosses_in_a_round_today(fed_avg):
    saved = Path(__file__).parents[2] / "docs/images/fed_avg_round.svg"
    assert lane(saved.read_text(encoding="utf-8"), "between") == lane(fed_avg, "between")


def test_cards_neither_overlap_nor_leave_the_picture(fed_avg):
    wide = fc.FederatedType({"長い名前" * 20: (np.float32, [1] * 30)}, fc.CLIENTS)
    for svg in (fed_avg, drawn(lambda x: fc.federated_collect(x), wide)):
        boxes = [box_of(frame) for frame, _ in cards(svg)]
        assert max(box[2] for box in boxes) < float(ElementTree.fromstring(svg).get("width"))
        for one, other in itertools.combinations(boxes, 2):
            assert one[2] < other[0] or one[3] < other[1] or other[3] < one[1]


@pytest.mark.parametrize(
    ("name", "seen"), [('x<b a="1">&amp;</b>y', 'x<b a="1">&amp;</b>y'), ("a\x00\nb", r"a\x00\nb")]
)
def test_names_stay_text(name, seen):
    def step(x):
        return {name: x[name] + 1}

    def whole(x):
        return fc.federated_sum(x), fc.federated_map(step, x)

    step.__name__ = whole.__name__ = name
    svg = drawn(whole, fc.FederatedType({name: np.int32}, fc.CLIENTS))
    root = ElementTree.fromstring(svg)
    tags = {x.tag.removeprefix(SVG) for x in root.iter()}
    assert tags == {"svg", "title", "g", "rect", "path", "text"}
    assert root.find(f"{SVG}text").text == seen
    summed = ["sum", "4 B", ascii(name), "int32"]
    assert lane(svg, "between") == [[*summed, "as it is", "4 B", ascii(name), "int32"]]
    assert lane(svg, "clients")[1] == ["runs", "1 step", seen, "1"]


def test_what_is_not_a_computation_is_refused():
    with pytest.raises(TypeError, match="Expected a computation but got function"):
        fc.display.to_svg(add)
