"""Common layers and losses, each as a function of a 4x6 input and a gain of 6, and four nestings."""

import torch
import torch.nn.functional as F
from torch import nn


def image(h):
    return h.reshape(1, 2, 3, 4)


def volume(h):
    return h.reshape(1, 2, 2, 2, 3)


def ramp(*shape):
    return torch.linspace(0.1, 0.9, torch.Size(shape).numel()).view(shape)


def heads(h):
    return h.reshape(1, 2, 4, 3)


def classes():
    return torch.tensor([0, 2, 5, 1])


def signs():
    return torch.tensor([1.0, -1.0, 1.0, -1.0])


def attention(query, **options):
    return F.scaled_dot_product_attention(query, query.sin(), query.cos(), **options)


def recurrent(op, gates, h, g, states=1):
    weights = [ramp(gates * 2, 6) * g, ramp(gates * 2, 2), ramp(gates * 2), ramp(gates * 2)]
    start = [ramp(1, 1, 2)] * states
    return op(h[:, None], start if states > 1 else start[0], weights, True, 1, 0.0, True, False, False)[0]


def weight_norm(h, g):
    return nn.utils.parametrizations._WeightNorm(0)(g[:4, None], h)


ACTIVATIONS = """relu relu6 elu selu celu leaky_relu gelu silu mish softplus softsign tanhshrink logsigmoid
hardtanh hardswish hardsigmoid hardshrink softshrink glu sigmoid tanh normalize""".split()  # noqa: SIM905
LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss poisson_nll_loss".split()  # noqa: SIM905

CASES = {
    **{name: lambda h, g, name=name: getattr(F, name)(h * g) for name in ACTIVATIONS},
    **{name: lambda h, g, name=name: getattr(F, name)(h, g.expand(4, 6)) for name in LOSSES},
    "gelu_tanh": lambda h, g: F.gelu(h * g, approximate="tanh"),
    "prelu": lambda h, g: F.prelu(h, g),
    "softmax": lambda h, g: F.softmax(h * g, -1),
    "log_softmax": lambda h, g: F.log_softmax(h * g, -1),
    "layer_norm": lambda h, g: F.layer_norm(h, (6,), g, g.sin()),
    "layer_norm_plain": lambda h, g: torch.layer_norm(h * g, (4, 6)),
    "batch_norm": lambda h, g: F.batch_norm(h, None, None, g, g.sin(), training=True),
    "batch_norm_eval": lambda h, g: F.batch_norm(h, ramp(6), ramp(6), g, g.sin()),
    "instance_norm": lambda h, g: F.instance_norm(image(h), weight=g[:2], bias=g[2:4]),
    "instance_norm_eval": lambda h, g: F.instance_norm(
        image(h), ramp(2), ramp(2), g[:2], use_input_stats=False
    ),
    "group_norm": lambda h, g: F.group_norm(h.reshape(2, 6, 2), 2, g, g.sin()),
    "group_norm_plain": lambda h, g: F.group_norm((h * g).reshape(2, 6, 2), 3),
    "rms_norm": lambda h, g: F.rms_norm(h, (6,), g),
    "weight_norm": weight_norm,
    "local_response_norm": lambda h, g: F.local_response_norm(image(h * g), 2),
    "attention": lambda h, g: attention(heads(h * g)),
    "attention_causal": lambda h, g: attention(heads(h * g), is_causal=True, scale=0.7),
    "attention_mask": lambda h, g: attention(heads(h * g), attn_mask=ramp(4, 4) > 0.4),
    "attention_bias": lambda h, g: attention(heads(h), attn_mask=g[:4].expand(4, 4)),
    "attention_gqa": lambda h, g: F.scaled_dot_product_attention(
        heads(h * g), heads(h)[:, :1], heads(h)[:, 1:], enable_gqa=True
    ),
    "linear": lambda h, g: F.linear(h, h * g, g[:4]),
    "bilinear": lambda h, g: F.bilinear(h, h.sin(), ramp(2, 6, 6) * g, g[:2]),
    "conv1d": lambda h, g: F.conv1d(h[None], g.view(1, 2, 3).repeat(2, 2, 1), g[:2], padding=1),
    "conv2d": lambda h, g: F.conv2d(image(h), g.view(1, 1, 2, 3).repeat(2, 1, 1, 1), groups=2),
    "conv3d": lambda h, g: F.conv3d(volume(h), g.view(1, 2, 1, 1, 3)),
    "conv_transpose2d": lambda h, g: F.conv_transpose2d(image(h), g.view(2, 1, 1, 3), stride=2),
    "embedding": lambda h, g: F.embedding(torch.tensor([0, 3, 3]), h * g),
    "embedding_padded": lambda h, g: F.embedding(torch.tensor([0, 3, 3]), h * g, padding_idx=1),
    "embedding_bag": lambda h, g: F.embedding_bag(torch.tensor([[0, 3], [3, 1]]), h * g),
    "embedding_bag_offsets": lambda h, g: F.embedding_bag(
        torch.tensor([0, 3, 3, 1]), h, torch.tensor([0, 1, 1]), mode="sum", per_sample_weights=g[:4]
    ),
    "embedding_bag_max": lambda h, g: F.embedding_bag(torch.tensor([[0, 3], [3, 1]]), h * g, mode="max"),
    "max_pool1d": lambda h, g: F.max_pool1d((h * g)[None], 2),
    "max_pool2d": lambda h, g: F.max_pool2d(image(h * g), 2),
    "max_pool3d": lambda h, g: F.max_pool3d(volume(h * g), 2),
    "avg_pool2d": lambda h, g: F.avg_pool2d(image(h * g), 2),
    "lp_pool2d": lambda h, g: F.lp_pool2d(image(h * g), 2, 2),
    "adaptive_avg_pool2d": lambda h, g: F.adaptive_avg_pool2d(image(h * g), (2, 3)),
    "adaptive_max_pool2d": lambda h, g: F.adaptive_max_pool2d(image(h * g), (2, 3)),
    "max_unpool2d": lambda h, g: F.max_unpool2d(*F.max_pool2d(image(h * g), 2, return_indices=True), 2),
    **{
        f"interpolate_{mode}": lambda h, g, mode=mode: F.interpolate(image(h * g), (5, 5), mode=mode)
        for mode in ("nearest", "bilinear", "bicubic", "area")
    },
    **{
        f"pad_{mode}": lambda h, g, mode=mode: F.pad(image(h * g), (1, 1, 1, 1), mode=mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "unfold": lambda h, g: F.unfold(image(h * g), 2),
    "fold": lambda h, g: F.fold((h * g)[None], (3, 4), 2),
    "pixel_shuffle": lambda h, g: F.pixel_shuffle((h * g).view(1, 4, 2, 3), 2),
    "affine_grid": lambda h, g: F.affine_grid((h[0] * g).view(1, 2, 3), [1, 1, 2, 2], align_corners=False),
    **{
        f"grid_sample_{mode}_{padding}": lambda h, g, mode=mode, padding=padding: F.grid_sample(
            image(h), g.view(1, 1, 3, 2), mode, padding, align_corners=padding == "border"
        )
        for mode in ("bilinear", "nearest", "bicubic")
        for padding in ("zeros", "border", "reflection")
    },
    "grid_sample_3d": lambda h, g: F.grid_sample(volume(h), g.view(1, 1, 1, 2, 3), align_corners=False),
    "cosine_similarity": lambda h, g: F.cosine_similarity(h, g[None]),
    "pairwise_distance": lambda h, g: F.pairwise_distance(h, g[None]),
    "pdist": lambda h, g: F.pdist(h * g),
    "cdist": lambda h, g: torch.cdist(h, g[None]),
    "lstm": lambda h, g: recurrent(torch.lstm, 4, h, g, states=2),
    "gru": lambda h, g: recurrent(torch.gru, 3, h, g),
    "cross_entropy": lambda h, g: F.cross_entropy(h * g, classes(), ramp(6), label_smoothing=0.1),
    "cross_entropy_soft": lambda h, g: F.cross_entropy(h, g.softmax(0).expand(4, 6)),
    "nll_loss": lambda h, g: F.nll_loss(h * g, classes(), ignore_index=2),
    "nll_loss_2d": lambda h, g: F.nll_loss(image(h * g), (ramp(1, 3, 4) > 0.5).long()),
    "binary_cross_entropy": lambda h, g: F.binary_cross_entropy(h.sigmoid(), g.sigmoid().expand(4, 6), ramp(6)),
    "bce_with_logits": lambda h, g: F.binary_cross_entropy_with_logits(
        h, g.sigmoid().expand(4, 6), pos_weight=ramp(6)
    ),
    "kl_div": lambda h, g: F.kl_div(h.log_softmax(1), g.softmax(0).expand(4, 6), reduction="batchmean"),
    "gaussian_nll_loss": lambda h, g: F.gaussian_nll_loss(h, g.expand(4, 6), 0.5),
    "hinge_embedding_loss": lambda h, g: F.hinge_embedding_loss(h @ g, signs()),
    "margin_ranking_loss": lambda h, g: F.margin_ranking_loss(h @ g, h[:, 0], signs(), margin=3.0),
    "cosine_embedding_loss": lambda h, g: F.cosine_embedding_loss(h, g.expand(4, 6), signs()),
    "triplet_margin_loss": lambda h, g: F.triplet_margin_loss(h, h * g, h.flip(0), margin=5.0),
    "multi_margin_loss": lambda h, g: F.multi_margin_loss(h * g, classes(), p=2, weight=ramp(6)),
    "multilabel_margin_loss": lambda h, g: F.multilabel_margin_loss(
        h * g, torch.tensor([[3, 0, -1, 1, 0, 0]] * 4)
    ),
    "multilabel_soft_margin_loss": lambda h, g: F.multilabel_soft_margin_loss(h * g, ramp(4, 6).round()),
    "ctc_loss": lambda h, g: F.ctc_loss(
        (h * g).view(4, 2, 3).log_softmax(2), torch.tensor([[1, 1], [2, 0]]), [4, 3], [2, 1]
    ),
}


def nestings(lib, loss, tasks, direction):
    """Scalar functions of the parameters, each with derivatives of `loss(parameters, task)` inside."""

    def adapted(p, task):
        return loss(p - 0.3 * lib.grad(loss)(p, task), task.cos())

    slope = lambda p: lib.grad(loss)(p, tasks[0]).square().sum()
    return {
        "maml": lambda p: lib.vmap(adapted, in_dims=(None, 0))(p, tasks).sum(),
        "grad_of_hessian": lambda p: lib.hessian(lambda task: loss(p, task))(tasks[0]).square().sum(),
        "third_order": lambda p: lib.grad(slope)(p).square().sum(),
        "grad_of_jvp": lambda p: lib.jvp(lambda q: loss(q, tasks[0]), (p,), (direction,))[1],
    }
