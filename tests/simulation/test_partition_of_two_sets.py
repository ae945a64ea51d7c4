"""With one scheme and seed, a client is tested on the classes that it was trained on."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import fedcontract as fc

partition = fc.simulation.datasets.partition
BY_CLASS = ["dirichlet", "shards", "labels"]
TREES = np.array(["ash", "birch", "cedar", "elm", "fir", "oak"])
TRAINING = [900] * 6


def codes(counts):
    return np.random.default_rng(sum(counts)).permutation(np.repeat(range(len(counts)), counts))


def shares(counts, scheme, label=lambda y: y, **options):
    """Each client's share of each class that has examples."""
    y = codes(counts)
    data = partition((y, label(y)), 5, scheme, seed=3, **options)
    own = [data.arrays_for_client(client)[0] for client in data.client_ids]
    return np.array([np.bincount(x, minlength=len(counts)) for x in own]) / np.maximum(counts, 1)


def assert_alike(scheme, counts, label=lambda y: y, tolerance=0.012, **options):
    expected = shares(TRAINING, scheme, label) * (np.array(counts) > 0)
    np.testing.assert_allclose(shares(counts, scheme, label, **options), expected, atol=tolerance)


@pytest.mark.parametrize("scheme", ["iid", "uneven", *BY_CLASS])
@pytest.mark.parametrize(
    "counts", [[300] * 6, [2000, 200, 200, 700, 200, 300], [300, 300, 0, 300, 0, 300]]
)
def test_shares_do_not_depend_on_size_order_balance_or_a_missing_code(scheme, counts):
    assert_alike(scheme, counts, tolerance=0.012 if scheme in BY_CLASS else 0.1)


@pytest.mark.parametrize("label", [TREES.__getitem__, lambda y: 10 * y - 20, lambda y: y + 1.0])
@pytest.mark.parametrize("missing", [0, 2, 5])
def test_any_class_may_be_missing(label, missing):
    counts = [300 * (at != missing) for at in range(6)]
    assert_alike("dirichlet", counts, label)
    for scheme in BY_CLASS:
        assert_alike(scheme, counts, label, classes=label(np.arange(6))[::-1])


@pytest.mark.parametrize("scheme", BY_CLASS)
def test_one_hot_labels_tell_of_a_last_class_that_is_missing(scheme):
    assert_alike(scheme, [300] * 5 + [0], np.eye(6).__getitem__)


@pytest.mark.parametrize("names", [[1, 2, 3, 5], [0, 10, 20, 30], ["3", "03", "a", "class 3"]])
def test_labels_that_are_no_codes_have_no_missing_class(names):
    own = shares([40] * 4, "labels", np.array(names).__getitem__)
    assert np.count_nonzero(own, axis=1).tolist() == [2] * 5


def test_gap_in_the_codes_is_told_of_or_ignored_where_no_client_could_hold_it(caplog):
    def sizes(clients, **options):
        y = np.repeat([0, 2], 6)
        data = partition((y, y), clients, "labels", labels_per_client=1, **options)
        return sorted(len(data.arrays_for_client(client)[0]) for client in data.client_ids)

    assert sizes(2) == [6, 6] and sizes(4, classes=[0, 2]) == [3] * 4 and not caplog.text
    assert sizes(3) == [0, 6, 6] and "pass classes=[0, 2]" in caplog.text


@pytest.mark.parametrize("scheme", BY_CLASS)
def test_spellings_of_a_label_are_one_class(scheme):
    def untidy(y):
        return np.where(np.arange(len(y)) % 2, np.char.upper(TREES[y]), np.char.add(TREES[y], " "))

    wanted = shares(TRAINING, scheme, TREES.__getitem__)
    np.testing.assert_array_equal(shares(TRAINING, scheme, untidy), wanted)


def test_label_outside_classes_is_refused():
    with pytest.raises(ValueError, match="The label 'oak' is not among classes"):
        shares(TRAINING, "shards", TREES.__getitem__, classes=TREES[:5])


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("iid", [[5, 7, 10, 11], [2, 3, 6, 9], [0, 1, 4, 8]]),
        ("uneven", [[5, 6, 7, 9], [0, 1, 2, 8, 10], [3, 4, 11]]),
        ("labels", [[0, 1, 9, 10], [3, 6, 8, 11], [2, 4, 5, 7]]),
    ],
)
def test_seed_deals_as_it_always_has(scheme, expected):
    data = partition((np.arange(12), np.arange(12) % 3), 3, scheme, seed=1)
    assert [data.arrays_for_client(client)[0].tolist() for client in data.client_ids] == expected


def classifier(*shape):
    model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(6)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, metrics=["accuracy"])
    return model


def evaluated(training, test, *shape):
    algorithms = fc.learning.algorithms
    history = fc.simulation.train(
        algorithms.build_weighted_fed_avg(
            lambda: classifier(*shape), fc.learning.optimizers.build_sgdm(2.0)
        ),
        training,
        rounds=8,
        batch_size=10,
        evaluation=algorithms.build_fed_eval(lambda: classifier(*shape)),
        evaluation_data=test,
        evaluate_every=8,
        progress=False,
    )
    return history[-1].metrics


def classes_by_client(data):
    datasets = map(data.create_tf_dataset_for_client, data.client_ids)
    return [{int(np.argmax(x)) for x, _ in own.as_numpy_iterator()} for own in datasets]


def frame_of(counts):
    y = codes(counts)
    return pd.DataFrame(np.eye(6)[y], columns=list("abcdef")).assign(label=TREES[y])


@pytest.mark.parametrize("scheme", ["shards", "labels"])
def test_frame_that_lacks_a_class_is_dealt_and_coded_like_the_other(scheme):
    training, test = (
        partition(frame_of(counts), 5, scheme).examples(list("abcdef"), "label")
        for counts in ([30] * 6, [0] + [20] * 5)
    )
    expected = [own - {0} for own in classes_by_client(training)]
    assert classes_by_client(test) != expected == classes_by_client(test.coded_like(training))
    assert test.coded_like(training).class_names == tuple(TREES)


def test_train_deals_the_test_set_like_the_training_set():
    def made(counts):
        y = codes(counts)
        return partition((np.eye(6, dtype=np.float32)[y], y), 6, "labels", labels_per_client=1)

    training, test = made([20] * 6), made([10] * 5 + [0])
    expected = [own - {5} for own in classes_by_client(training)]
    assert classes_by_client(test) != expected
    seen = []

    def note(rows):  # It needs eager tensors, and so runs for each client.
        seen.append({int(y) for _, y in rows.as_numpy_iterator()})
        return rows

    evaluated(training, test.preprocess(note), 6)
    assert seen[-6:] == expected


def folder_of(path, classes):
    """In an image of the class `n`, pixel `n` is the only one that is lit."""
    for code in classes:
        (path / TREES[code]).mkdir(parents=True)
        image = tf.io.encode_png(np.eye(6, dtype=np.uint8)[code].reshape(2, 3, 1)).numpy()
        for number in range(4):
            (path / TREES[code] / f"{number}.png").write_bytes(image)
    return path


@pytest.fixture
def folders(tmp_path):
    return folder_of(tmp_path / "train", range(6)), folder_of(tmp_path / "test", [1, 2, 4, 5])


AS_DRAWN = {"image_size": (2, 3), "color_mode": "grayscale"}


def test_train_codes_a_test_folder_that_lacks_classes_by_their_names(folders):
    training, test = (partition(x, 2, **AS_DRAWN).preprocess(lambda rows: rows) for x in folders)
    assert evaluated(training, test, 2, 3, 1)["eval/accuracy"] == 1


@pytest.mark.parametrize(
    ("scheme", "mode"), [("dirichlet", "int"), ("shards", "categorical"), ("labels", "int")]
)
def test_folder_is_dealt_and_coded_like_another(folders, scheme, mode):
    training, own = (partition(x, 3, scheme, label_mode=mode, **AS_DRAWN) for x in folders)
    test = own.coded_like(training)
    assert own.class_names == ("birch", "cedar", "fir", "oak")
    assert test.class_names == tuple(TREES)
    assert test.element_type_structure == training.element_type_structure
    assert classes_by_client(test) == [x - {0, 3} for x in classes_by_client(training)]
    for x, y in test.create_tf_dataset_from_all_clients().as_numpy_iterator():
        assert x.argmax() == (y if mode == "int" else y.argmax())
    with pytest.raises(ValueError, match="The class 'ash' is not among"):
        training.coded_like(own)


def test_pipelines_from_folders_with_other_classes_are_refused(folders):
    read = keras.utils.image_dataset_from_directory
    training, test = (partition(read(x, **AS_DRAWN).prefetch(1), 2) for x in folders)
    with pytest.raises(ValueError, match="the class 'birch' in one set and 'ash' in the"):
        evaluated(training, test, 2, 3, 1)
