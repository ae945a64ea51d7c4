"""An admitted contract cannot see memory that the site's process has used for something else."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from audit.test_ops import contract, node_of, with_graph
from engine.helpers import F32, clients, saved

import fedcontract as fc
from fedcontract.audit import Policy, PolicyError, admit

ops = tf.raw_ops
SIZE = 200


def admitted(local):
    return admit(Policy(), saved(fc.tf_computation(lambda x: local(x), F32)))


def run(local):
    """The result of an admitted leaf, just after many buffers of other data were freed."""
    leaf = admitted(local)
    [tf.fill([size], 7.0) for size in (1, SIZE, 2 * SIZE) for _ in range(200)]
    return leaf(1.0)


def fake(x):
    return ops.FakeParam(dtype=tf.float32, shape=[SIZE]) * x


@pytest.mark.parametrize(
    "local", [fake, lambda x: tf.cond(x > 0, lambda: fake(x), lambda: fake(-x))]
)
def test_a_fake_parameter_is_zeros(local):
    assert run(local).tolist() == [0] * SIZE


def test_the_gaps_of_a_stitch_are_zeros():
    assert run(lambda x: tf.dynamic_stitch([SIZE - 1], [x])).tolist() == [0] * (SIZE - 1) + [1]


@pytest.mark.parametrize(
    "vectors",
    [
        lambda matrix: ops.Svd(input=matrix, compute_uv=False, full_matrices=True).u,
        lambda matrix: ops.SelfAdjointEigV2(input=matrix, compute_v=False).v,
    ],
)
def test_vectors_that_were_not_asked_for_are_computed(vectors):
    assert run(lambda x: tf.reduce_sum(tf.abs(tf.reshape(vectors(tf.eye(3) * x), [-1])))) == 3


def reserved(shape):
    return ops.TensorListReserve(element_shape=shape, num_elements=2, element_dtype=tf.float32)


def scattered(x):
    return ops.TensorListScatterIntoExistingList(
        input_handle=reserved([1, SIZE]), tensor=tf.fill([2, 1, 1], x), indices=[0, 1]
    )


def added(x):
    short = ops.TensorListFromTensor(tensor=tf.fill([2, 1, 1], x), element_shape=-1)
    return tf.add_n([reserved([1, SIZE]), short])


OF_A_LIST = {"element_shape": -1, "element_dtype": tf.float32}


def stacked(items):
    return ops.TensorListStack(input_handle=items, **OF_A_LIST)


def filter_gradient(op, shape):
    def local(x):
        images = tf.fill(shape, x)
        options = {"filter_sizes": [1, 1, 1, 1], "strides": [1] * 4, "padding": "SAME"}
        return op(input=images, out_backprop=images, **options)

    return local


def nothing(x, *shape):
    return tf.fill(shape, x)


def unknown(x, *shape):
    """A tensor whose shape shows only when the graph runs."""
    return tf.fill(tf.cast(x, tf.int32) * shape, x)


def convolved(op, axes):
    return lambda x: op(
        input=unknown(x, *[2] * axes),
        filter=tf.ones([3] * (axes - 2) + [2, 1]),
        strides=[1] * axes,
        padding="VALID",
    )


def unpooled(op, axes):
    """The gradient has one number, where the pool gives many."""

    def local(x):
        window, shape = [1] + [2] * (axes - 2) + [1], [4] * axes
        options = {"ksize": window, "strides": window, "padding": "VALID"}
        if op.startswith("Avg"):
            inputs = {"orig_input_shape": shape}
        else:
            images = tf.fill(shape, x)
            inputs = {"orig_input": images, "orig_output": tf.nn.max_pool(images, 2, 2, "VALID")}
        return getattr(ops, op)(grad=unknown(x, *[1] * axes), **inputs, **options)

    return op, local


def image_gradient(op, axes, window, filters):
    """The gradient is empty, and the images are not."""

    def local(x):
        places = [max(0, 5 - window)] * (axes - 2)
        return getattr(ops, op)(
            input_sizes=[1, *[4] * (axes - 2), 1],
            filter=unknown(x, *[window] * (axes - 2), 1, filters),
            out_backprop=unknown(x, 1, *places, filters),
            strides=[1] * axes,
            padding="VALID",
        )

    return op, local


COUNTED = {"values": [0, 1, 2], "size": 3}
TOO_LITTLE = [
    ("TensorListStack", lambda x: stacked(scattered(x))),
    ("TensorListStack", lambda x: stacked(added(x))),
    ("TensorListStack", lambda x: tf.cond(x > 0, *[lambda: stacked(scattered(x))] * 2)),
    (
        "TensorListStack",
        lambda x: (
            tf.data.Dataset.from_tensors(x).map(lambda y: stacked(added(y))).get_single_element()
        ),
    ),
    (
        "TensorListGather",
        lambda x: ops.TensorListGather(input_handle=scattered(x), indices=[0, 1], **OF_A_LIST),
    ),
    (
        "TensorListConcatV2",
        lambda x: ops.TensorListConcatV2(input_handle=scattered(x), leading_dims=[], **OF_A_LIST)[
            0
        ],
    ),
    ("RFFT", lambda x: ops.RFFT(input=nothing(x, 2, 0), fft_length=[SIZE])),
    ("RFFT2D", lambda x: ops.RFFT2D(input=nothing(x, 0, 2), fft_length=[2, 2])),
    ("IRFFT", lambda x: ops.IRFFT(input=tf.cast(nothing(x, 0), tf.complex64), fft_length=[4])),
    (
        "IRFFT2D",
        lambda x: ops.IRFFT2D(input=tf.cast(nothing(x, 0, 3), tf.complex64), fft_length=[4, 4]),
    ),
    (
        "MatrixSolveLs",
        lambda x: ops.MatrixSolveLs(
            matrix=nothing(x, 0, 5), rhs=nothing(x, 0, 2), l2_regularizer=1
        ),
    ),
    ("Conv2D", convolved(ops.Conv2D, 4)),
    ("Conv3D", convolved(ops.Conv3D, 5)),
    ("DepthwiseConv2dNative", convolved(ops.DepthwiseConv2dNative, 4)),
    unpooled("AvgPoolGrad", 4),
    unpooled("AvgPool3DGrad", 5),
    unpooled("MaxPoolGrad", 4),
    unpooled("MaxPool3DGrad", 5),
    ("Conv2DBackpropFilter", filter_gradient(ops.Conv2DBackpropFilter, [2, 4, 0, 1])),
    (
        "DepthwiseConv2dNativeBackpropFilter",
        filter_gradient(ops.DepthwiseConv2dNativeBackpropFilter, [0, 4, 4, 1]),
    ),
    image_gradient("DepthwiseConv2dNativeBackpropInput", 4, window=3, filters=0),
    image_gradient("DepthwiseConv2dNativeBackpropInput", 4, window=5, filters=1),
    image_gradient("Conv3DBackpropInputV2", 5, window=3, filters=0),
    ("RaggedBincount", lambda x: ops.RaggedBincount(splits=[0, 3], weights=[x], **COUNTED)),
    (
        "SparseBincount",
        lambda x: ops.SparseBincount(
            indices=[[0], [1], [2]], dense_shape=[3], weights=[x], **COUNTED
        ),
    ),
]


@pytest.mark.parametrize(("op", "local"), TOO_LITTLE)
def test_an_op_fails_on_inputs_for_which_it_would_show_old_memory(op, local):
    with pytest.raises(Exception, match=f"{op} needs"):
        admitted(local)(1.0)


@pytest.mark.parametrize("rate", [np.nan, np.inf, 1e12])
def test_a_poisson_draw_fails_where_it_would_never_end(rate):
    assert 800 < run(lambda x: tf.random.poisson([], 1000 * x)) < 1200
    with pytest.raises(Exception, match="needs a rate well within"):
        run(lambda x: tf.random.poisson([], rate * x, tf.int32))


@pytest.mark.parametrize(("convolve", "axes"), [(tf.nn.depthwise_conv2d, 4), (tf.nn.conv3d, 5)])
def test_a_convolution_that_fits_has_its_usual_gradient_for_the_images(convolve, axes):
    def local(x):
        images = tf.fill([3] * axes, x)
        with tf.GradientTape() as tape:
            tape.watch(images)
            features = convolve(images, tf.ones([2] * (axes - 2) + [3, 1]), [1] * axes, "VALID")
        return tape.gradient(features, images)

    np.testing.assert_array_equal(run(local), local(1.0))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_lists_of_the_right_shapes_are_read_as_ever(is_compiled):
    def partly_written(x):
        rows = tf.TensorArray(tf.float32, 3, element_shape=[2]).write(1, [x, 2 * x])
        return rows.stack(), rows.gather([1]), rows.concat()

    stack, gathered, joined = run(tf.function(partly_written, jit_compile=is_compiled))
    assert stack.tolist() == [[0, 0], [1, 2], [0, 0]] and gathered.tolist() == [[1, 2]]
    assert joined.tolist() == [0, 0, 1, 2, 0, 0]


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [1, 0], [1, 1], [0, 0]]])
def test_convolutions_and_pools_that_fit_have_their_usual_gradients(padding):
    def local(x):
        images = tf.reshape(tf.range(162.0), [1, 9, 9, 2]) * x
        kernel = tf.ones([2, 3, 2, 2])
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            features = tf.nn.conv2d(images, kernel, 1, padding)
            pooled = tf.nn.avg_pool2d(tf.nn.max_pool2d(features, 3, 2, padding), 2, 3, "SAME")
        return tape.gradient(pooled, kernel)

    expected = tf.function(local)(1.0)
    np.testing.assert_allclose(run(local), expected, rtol=1e-6)


def image(x):
    return tf.fill([1, 2, 2, 1], x)


def transformed(x, fill_mode):
    return ops.ImageProjectiveTransformV3(
        images=image(x),
        transforms=[[1, 0, 0, 0, 1, 0, 0, 0]],
        output_shape=[2, 2],
        fill_value=0,
        interpolation="NEAREST",
        fill_mode=fill_mode,
    )


def recurrent(x):
    rows = tf.fill([1, 1, 1], x)
    return ops.CudnnRNNV3(input=rows, input_h=rows, input_c=rows, params=[x], sequence_lengths=[1])[
        0
    ]


REFUSED = {
    "Cholesky": lambda x: tf.linalg.cholesky([[x]]),
    "CudnnRNNV3": recurrent,
    "FusedBatchNormV3": lambda x: tf.compat.v1.nn.fused_batch_norm(image(x), [x], [x])[0],
    "StatelessRandomBinomial": lambda x: tf.random.stateless_binomial([1], [1, 2], x, x),
    "ImageProjectiveTransformV3:fill_mode": lambda x: transformed(x, "OTHER"),
    "StringFormat:handle": lambda x: tf.strings.length(
        ops.StringFormat(inputs=[x, tf.Variable(x).handle], template="%s %s")
    ),
    "AsString:handle": lambda x: tf.strings.length(ops.AsString(input=reserved([1]))),
}


@pytest.mark.parametrize("op", REFUSED)
def test_an_op_that_shows_the_memory_or_the_process_is_refused(op):
    data = saved(contract(lambda x: tf.reduce_sum(REFUSED[op](x)), F32))
    with pytest.raises(PolicyError, match=f"The op {op} can reach the (memory|process)"):
        admit(Policy(), data)
    admit(Policy(extra_ops=[op]), data)


def test_the_same_ops_are_pure_with_their_usual_attributes():
    assert run(lambda x: transformed(x, "REFLECT")).sum() == 4
    assert run(lambda x: tf.strings.format("{}", tf.as_string(tf.cast(x, tf.int32)))) == b'"1"'


def overwrite_the_input(graph):
    node_of(graph, "Neg").attr["_forward_from"].list.i[:] = [0, 0]


def take_a_value_from_the_caller(graph):
    node_of(graph, "Neg").attr["T"].placeholder = "T"


@pytest.mark.parametrize("edit", [overwrite_the_input, take_a_value_from_the_caller])
def test_an_attribute_that_no_traced_graph_has_is_refused(edit):
    with pytest.raises(PolicyError, match=r"attribute:\w+ is not known to be pure"):
        admit(Policy(), with_graph(contract(tf.negative), edit))


@pytest.mark.parametrize(
    "solve",
    [
        lambda: fc.tf_computation(lambda x: tf.linalg.cholesky(x), (F32, [2, 2])),
        lambda: fc.jax.computation(jax.numpy.linalg.inv, (F32, [2, 2])),
    ],
)
def test_linear_algebra_that_shows_memory_is_refused_only_where_a_site_runs_it(solve):
    leaf, matrices = solve(), clients((F32, [2, 2]))
    at_sites = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(leaf, x)), matrices
    )
    at_server = fc.federated_computation(
        lambda x: fc.federated_map(leaf, fc.federated_sum(x)), matrices
    )
    with pytest.raises(PolicyError, match="can reach the memory"):
        admit(Policy(), saved(at_sites))
    assert admit(Policy(), saved(at_server))([np.eye(2)]).tolist() == [[1, 0], [0, 1]]
