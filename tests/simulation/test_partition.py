import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

partition = fc.simulation.datasets.partition
SCHEMES = ["iid", "uneven", "dirichlet", "shards", "labels"]
X, Y = np.arange(600), np.arange(600) % 6


def dealt(data, part=0):
    return [data.arrays_for_client(client)[part].tolist() for client in data.client_ids]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("clients", [3, 7, 100])
def test_each_example_goes_to_one_client_as_the_seed_decides(scheme, clients):
    first, again, other = (partition((X, Y), clients, scheme, seed=seed) for seed in (1, 1, 2))
    assert len(first.client_ids) == clients
    assert np.sort(np.concatenate(dealt(first))).tolist() == X.tolist()
    assert dealt(first, 1) == [[x % 6 for x in own] for own in dealt(first)]
    assert dealt(first) == dealt(again) != dealt(other)


def test_iid_sizes_are_equal_and_uneven_ones_are_not():
    assert {len(own) for own in dealt(partition((X,), 7))} == {85, 86}
    sizes = [len(own) for own in dealt(partition((X,), 30, "uneven", sigma=2))]
    assert min(sizes) >= 1 and max(sizes) > 20 * min(sizes)


def test_a_smaller_alpha_gives_each_label_to_fewer_clients():
    def largest_share(alpha):
        clients = dealt(partition((X, Y), 5, "dirichlet", alpha=alpha), 1)
        return np.max([np.bincount(own, minlength=6) for own in clients], axis=0).mean()

    assert largest_share(0.01) > 85 and largest_share(1000) < 25


def test_shards_and_labels_limit_a_clients_labels():
    sharded = dealt(partition((X, Y), 6, "shards", shards_per_client=2), 1)
    assert all(len(own) == 100 and len(set(own)) <= 2 for own in sharded)
    fixed = dealt(partition((X, Y), 7, "labels", labels_per_client=4), 1)
    assert {len(set(own)) for own in fixed} == {4}


@pytest.mark.parametrize(
    ("arrays", "part", "labels"),
    [
        ({"x": X, "label": Y}, "x", None),
        ({"x": X, "digit": Y}, "x", "digit"),
        ((Y, X), 1, 0),
        ((X,), 0, Y.tolist()),
        ((X, np.eye(6)[Y]), 0, None),
        ((X, Y[:, None].astype(np.float32)), 0, None),
        ((X.tolist(), [f"class {y}" for y in Y]), 0, None),
    ],
)
def test_labels_are_found_in_any_form(arrays, part, labels):
    expected = dealt(partition((X, Y), 4, "dirichlet"))
    assert dealt(partition(arrays, 4, "dirichlet", labels=labels), part) == expected


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (((X, Y), 3, "random"), {}, "no scheme 'random'"),
        (((X, Y), 0), {}, "at least 1"),
        (((X, Y), 601), {}, "too few"),
        (((X, Y[1:]), 3), {}, "one row for each example"),
        (((X, Y), 3), {"alpha": 1}, r"but got \['alpha'\]"),
        (((X, Y), 3, "dirichlet"), {"alpha": 0}, "above 0"),
        (((X, Y), 3, "uneven"), {"sigma": np.nan}, "sigma is nan"),
        (((X, Y), 400, "shards"), {}, "from 1 to 1"),
        (((X, Y), 2, "labels"), {}, "from 3 to 6"),
        (((X, Y), 500, "labels"), {}, "100 examples, too few"),
        ((X, 3, "shards"), {}, "Pass labels"),
        (((X, X / 7), 3, "shards"), {}, "bins"),
        (((X, np.ones((600, 3))), 3, "shards"), {}, "one class for each"),
    ],
)
def test_bad_options_are_refused(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        partition(*arguments, **options)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda data: data.shuffle(600),
        lambda data: data.shuffle(600).batch(32).prefetch(1),
        lambda data: data.batch(50, drop_remainder=True).shuffle(9),
        lambda data: data.batch(32).unbatch(),
    ],
)
def test_a_dataset_is_dealt_alike_however_it_is_shuffled_and_batched(prepare):
    plain = tf.data.Dataset.from_tensor_slices((X[:, None], Y[:, None], X.astype(str)[:, None]))
    clients = dealt(partition(prepare(plain), 4, "dirichlet"))
    assert sorted(x for own in clients for (x,) in own) == X.tolist()
    assert clients == dealt(partition(plain, 4, "dirichlet"))


def test_a_dataset_that_cannot_be_dealt_is_refused():
    with pytest.raises(ValueError, match="never ends"):
        partition(tf.data.Dataset.range(5).repeat(), 2)
    with pytest.raises(TypeError, match="order may change"):
        partition(tf.data.Dataset.range(600), 2, "shards", labels=Y)
    unclear = tf.data.Dataset.from_generator(
        lambda: [[1, 2], [3, 4]], output_signature=tf.TensorSpec([None], tf.int32)
    )
    with pytest.raises(ValueError, match="batched=True"):
        partition(unclear, 2)
    assert partition(unclear, 1, batched=True).arrays_for_client("0").shape == (4,)


@pytest.fixture
def folder(tmp_path):
    """Image `n` is grey at the level `n`, and of the class `n // 6`."""
    for number in range(12):
        path = tmp_path / f"class {number // 6}" / f"{number:02}.png"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(tf.io.encode_png(np.full((4, 4, 3), number, np.uint8)).numpy())
    return tmp_path


def seen(data):
    datasets = map(data.create_tf_dataset_for_client, data.client_ids)
    return [[(int(x[0, 0, 0]), y.tolist()) for x, y in own.as_numpy_iterator()] for own in datasets]


def test_a_folder_and_its_keras_dataset_are_dealt_alike(folder):
    by_path = partition(folder, 3, "shards", image_size=(2, 2))
    assert by_path.element_type_structure[0].shape == (2, 2, 3)
    assert sorted(x for own in seen(by_path) for x in own) == [(n, n // 6) for n in range(12)]
    shuffled = keras.utils.image_dataset_from_directory(folder, batch_size=5, image_size=(2, 2))
    assert seen(partition(shuffled, 3, "shards")) == seen(by_path)


def test_the_labels_and_options_given_to_keras_are_kept(folder):
    dataset = keras.utils.image_dataset_from_directory(
        folder, labels=[n % 2 for n in range(12)], image_size=(3, 5), color_mode="grayscale"
    )
    data = partition(dataset, 2, "labels", labels_per_client=1)
    assert data.element_type_structure[0].shape == (3, 5, 1)
    assert sorted(seen(data)) == [[(n, n % 2) for n in range(first, 12, 2)] for first in (0, 1)]


def test_images_are_loaded_only_when_they_are_read(folder):
    broken = folder / "class 1" / "11.png"
    image = broken.read_bytes()
    broken.write_bytes(b"not an image")
    data = partition(keras.utils.image_dataset_from_directory(folder, image_size=(2, 2)), 1)
    batches = data.batches_for_client("0", 5, epochs=2, shuffle_seed=0)
    broken.write_bytes(image)
    levels = [x[:, 0, 0, 0].tolist() for x, _ in batches.as_numpy_iterator()]
    assert [len(batch) for batch in levels] == [5, 5, 2] * 2
    assert np.sort(np.concatenate(levels[:3])).tolist() == list(range(12))
    assert levels[:3] != levels[3:]


@pytest.mark.parametrize("label_mode", ["int", None])
def test_images_can_be_opened_by_a_computation(folder, label_mode):
    data = partition(folder, 3, image_size=(2, 2), label_mode=label_mode)
    assert len(list(data.dataset_computation("1"))) == 4
    (batch,) = data.batches_for_client("1", 4)
    assert tf.nest.flatten(batch)[0].shape == (4, 2, 2, 3)
