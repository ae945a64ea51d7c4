"""The ATen ops that a leaf may hold. Each computes from its arguments alone.

A name stands for its overloads, and for its in-place form, but for none that takes `out`.
"""

from __future__ import annotations

from fedcontract.ir.leaves import Reach

_ELEMENTWISE = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arcsin arctan arctan2 asin asinh atan
    atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil clamp clamp_max clamp_min clip complex conj copysign cos cosh deg2rad digamma
    div divide eq erf erfc erfinv exp exp2 expm1 float_power floor floor_divide fmax fmin fmod frac
    ge greater greater_equal gt heaviside hypot imag isclose isfinite isin isinf isnan isneginf
    isposinf ldexp le lerp less less_equal lgamma log log10 log1p log2 logaddexp logaddexp2
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul multiply
    nan_to_num ne neg negative not_equal polar positive pow rad2deg real reciprocal remainder
    resolve_conj resolve_neg round rsqrt rsub sgn sign signbit sin sinc sinh special_entr
    special_erf special_erfc special_expit special_expm1 special_gammaln special_log1p
    special_log_ndtr special_logit special_ndtr special_ndtri special_xlog1py special_xlogy sqrt
    square sub subtract tan tanh true_divide trunc where xlogy __and__ __iand__ __ilshift__ __ior__
    __irshift__ __ixor__ __lshift__ __or__ __rshift__ __xor__
"""
_ACTIVATIONS = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax
    mish prelu relu relu6 selu sigmoid silu softmax softplus softshrink threshold
"""
_REDUCTIONS = """
    all amax amin aminmax any argmax argmin argsort bucketize count_nonzero cummax cummin cumprod
    cumsum diff dist histc kthvalue linalg_norm linalg_vector_norm logcumsumexp logsumexp max mean
    median min mode msort nanmean nanmedian nansum norm prod quantile renorm searchsorted sort std
    std_mean sum topk trace trapezoid var var_mean
"""
_PRODUCTS = """
    addbmm addmm addmv addr baddbmm bilinear bmm cdist cosine_similarity cross dot einsum inner kron
    linalg_cross linalg_vecdot linear matmul mm mv outer pairwise_distance tensordot vdot
"""
_MATRICES = """
    det fft_fft fft_fft2 fft_fftn fft_fftshift fft_ifft fft_ifft2 fft_ifftn fft_ifftshift fft_irfft
    fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn inverse linalg_cholesky linalg_cholesky_ex
    linalg_det linalg_eigh linalg_eigvalsh linalg_inv linalg_matrix_norm linalg_pinv linalg_qr
    linalg_slogdet linalg_solve linalg_solve_triangular linalg_svd linalg_svdvals logdet stft
"""
_SHAPES = """
    alias atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to cat chunk clone
    column_stack concat concatenate constant_pad_nd contiguous copy detach diag diag_embed diagflat
    diagonal dstack expand expand_as flatten flip fliplr flipud hstack matrix_H meshgrid mH moveaxis
    movedim mT narrow numpy_T pad permute ravel repeat repeat_interleave reshape reshape_as roll
    rot90 select slice split split_with_sizes squeeze stack swapaxes swapdims t tensor_split tile to
    transpose tril triu type_as unbind unflatten unfold unsqueeze view view_as view_as_complex
    view_as_real vstack _to_copy
"""
_INDEXING = """
    argwhere embedding embedding_renorm gather index index_add index_copy index_fill index_put
    index_select masked_scatter masked_select nonzero nonzero_numpy one_hot scatter scatter_add
    scatter_reduce take take_along_dim
"""
_FACTORIES = """
    arange eye fill full full_like linspace logspace new_full new_ones new_zeros ones ones_like
    scalar_tensor tril_indices triu_indices zero zeros zeros_like
"""
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm
    channel_shuffle conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    grid_sampler group_norm gru_cell im2col instance_norm layer_norm lstm_cell max_pool1d
    max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices
    pixel_shuffle pixel_unshuffle rms_norm rnn_relu_cell rnn_tanh_cell upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
    nll_loss_nd poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
# These draw from the leaf's seed. The second group does so only while it drops something out.
_DRAWS = """
    bernoulli exponential multinomial normal poisson rand rand_like randint randint_like randn
    randn_like random randperm uniform
"""
_DROPOUT = """
    alpha_dropout dropout feature_alpha_dropout feature_dropout gru lstm rnn_relu rnn_tanh
    scaled_dot_product_attention
"""
_GROUPS = (
    *(_ELEMENTWISE, _ACTIVATIONS, _REDUCTIONS, _PRODUCTS, _MATRICES, _SHAPES, _INDEXING),
    *(_FACTORIES, _LAYERS, _LOSSES, _DRAWS, _DROPOUT),
)

PURE = frozenset(name for group in _GROUPS for name in group.split())
DRAWS = frozenset(_DRAWS.split())
DROPOUT = frozenset(_DROPOUT.split())
RECURRENT = frozenset({"gru", "lstm", "rnn_relu", "rnn_tanh"})

# With any other op, what `vmap` gives one lane may depend on the values of another. The gradient of
# a product or of a determinant, for one, takes another formula for all lanes if one has a zero.
_INSEPARABLE = """
    argwhere cdist cumprod embedding_renorm histc index_fill masked_scatter masked_select nonzero
    nonzero_numpy prod take
"""
SEPARABLE = PURE - DRAWS - {*_MATRICES.split(), *_INSEPARABLE.split()}

# These may return their argument or a view of it, though their schemas do not say so.
_UNDECLARED_VIEWS = """
    alpha_dropout atleast_1d atleast_2d atleast_3d broadcast_tensors diff dropout einsum
    feature_alpha_dropout feature_dropout meshgrid type_as
"""
UNDECLARED_VIEWS = frozenset(_UNDECLARED_VIEWS.split())

# No gradient goes back through these, as they read only a shape or give no floats.
_WITHOUT_GRADIENT = """
    all any argmax argmin argsort bucketize count_nonzero detach eq full_like ge gt isclose isfinite
    isin isinf isnan le logical_and logical_not logical_or logical_xor lt ne new_full new_ones
    new_zeros nonzero ones_like rand_like randint_like randn_like searchsorted zeros_like
"""
WITHOUT_GRADIENT = frozenset(_WITHOUT_GRADIENT.split())

# Overloads that read sizes from a tensor's values or lay its bytes out anew, and inner forms of
# other overloads, which check less.
_EXCLUDED = """
    addmm.dtype baddbmm.dtype bmm.dtype gru.data lstm.data mm.dtype narrow.Tensor
    repeat_interleave.Tensor rnn_relu.data rnn_tanh.data tensor_split.tensor_indices_or_sections
    view.dtype
"""
EXCLUDED = frozenset(_EXCLUDED.split()) | {name for name in PURE if "upsample_" in name}

# Why the best known of the other ops are left out. The audit shows it.
_MEMORY = """
    as_strided empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize
    resize_as set _reshape_alias _unsafe_index _unsafe_index_put _unsafe_view
"""
REFUSED: dict[str, Reach] = {
    **dict.fromkeys(_MEMORY.split(), "memory"),
    **dict.fromkeys(("from_file", "save"), "files"),
    **dict.fromkeys(("_print", "manual_seed", "warn"), "process"),
}
