"""The optimizers. Each takes the steps of its namesake in torch.optim."""

from typing import Any

from torch import Tensor

from ftcheck.optim._leaves import Leaf, Moments, Optimizer, leaf_by_leaf
from ftcheck.optim._numbers import Scalar, bias_correction, checked, is_off, like, root


def _plus(tensor: Tensor, factor: Scalar, other: Tensor) -> Tensor:
    """One kernel, if the factor is a number."""
    if isinstance(factor, Tensor):
        return tensor + factor * other
    return tensor.add(other, alpha=factor) if factor else tensor


def _with_decay(leaf: Leaf, maximize: bool) -> Tensor:
    """The gradient of the loss with its L2 penalty."""
    return _plus(-leaf.gradient if maximize else leaf.gradient, leaf.weight_decay, leaf.param)


def _averaged(average: Tensor, new: Tensor, decay: Scalar) -> Tensor:
    if isinstance(decay := like(decay, new), Tensor):
        return decay * average + (1 - decay) * new
    return average.lerp(new, 1 - decay)


def sgd(
    lr: Any = 1e-3,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: Any = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """Stochastic gradient descent, as `torch.optim.SGD`.

    Args:
        lr: A number, a tensor, a prefix tree of the parameters, or a function of the step, counted from 0.
        momentum: How much of the last velocity is kept.
        dampening: How much of each gradient after the first is left out of the velocity.
        weight_decay: The L2 penalty, in any form that `lr` takes.
        nesterov: Whether to look ahead by the momentum.
        maximize: Whether to go up the gradient.

    Returns:
        An `Optimizer`.

    >>> optimizer, weight = sgd(0.5), torch.ones(2)
    >>> optimizer.update(weight, optimizer.init(weight))[0]
    tensor([-0.5000, -0.5000])
    """
    momentum, dampening = checked(momentum, "sgd: momentum"), checked(dampening, "sgd: dampening")
    if nesterov and (is_off(momentum) or not is_off(dampening)):
        raise ValueError("sgd: nesterov needs a momentum and no dampening")

    def rule(leaf: Leaf, moments: Moments) -> Tensor:
        direction = gradient = _with_decay(leaf, maximize)
        if moments:
            kept = like(momentum, gradient)
            added = gradient
            if not is_off(dampening):  # torch leaves it out at the first step, and with no momentum
                added = (1 - like(dampening, gradient) * (leaf.t - 1).sign() * (kept != 0)) * gradient
            moments["momentum_buffer"] = velocity = kept * moments["momentum_buffer"] + added
            direction = gradient + kept * velocity if nesterov else velocity
        return -leaf.lr * direction

    return leaf_by_leaf("sgd", rule, [] if is_off(momentum) else ["momentum_buffer"], lr, weight_decay)


def _adam(
    is_decoupled: bool,
    lr: Any,
    betas: Any,
    eps: Scalar,
    weight_decay: Any,
    amsgrad: bool,
    maximize: bool,
    eps_root: Scalar,
) -> Optimizer:
    name = "adamw" if is_decoupled else "adam"
    if not hasattr(betas, "__len__") or getattr(betas, "ndim", 1) != 1 or len(betas) != 2:
        raise TypeError(f"{name}: betas must be a pair, got {betas!r}")
    betas = (
        betas
        if isinstance(betas, Tensor)
        else [checked(beta, f"{name}: betas[{i}]", 1) for i, beta in enumerate(betas)]
    )
    eps, eps_root = checked(eps, f"{name}: eps"), checked(eps_root, f"{name}: eps_root")

    def rule(leaf: Leaf, moments: Moments) -> Tensor:
        first, second = betas[0], betas[1]
        gradient = _with_decay(leaf._replace(weight_decay=0.0) if is_decoupled else leaf, maximize)
        moments["exp_avg"] = mean = _averaged(moments["exp_avg"], gradient, first)
        moments["exp_avg_sq"] = squares = _averaged(moments["exp_avg_sq"], gradient * gradient, second)
        if amsgrad:
            moments["max_exp_avg_sq"] = squares = moments["max_exp_avg_sq"].maximum(squares)
        # The corrections for bias go into the scalars, so that they cost nothing for each element.
        correction = bias_correction(second, leaf.t)
        scale = root(squares, eps_root, correction)
        scale = scale if is_off(eps) else scale + like(eps, gradient) * correction.sqrt()
        update: Tensor = mean / scale * (-leaf.lr * correction.sqrt() / bias_correction(first, leaf.t))
        shrinks = is_decoupled and not is_off(leaf.weight_decay)
        return _plus(update, -leaf.lr * leaf.weight_decay, leaf.param) if shrinks else update

    return leaf_by_leaf(
        name, rule, ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(amsgrad)], lr, weight_decay
    )


def adam(
    lr: Any = 1e-3,
    betas: Any = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Any = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    eps_root: Scalar = 0.0,
) -> Optimizer:
    """Adam, as `torch.optim.Adam`. A gradient of exactly zero gives no NaN at any order.

    Args:
        lr: A number, a tensor, a prefix tree of the parameters, or a function of the step, counted from 0.
        betas: How much is kept of the averages of the gradient and of its square.
        eps: Added to the root of the average square.
        weight_decay: The L2 penalty, in any form that `lr` takes.
        amsgrad: Whether to divide by the largest average square so far.
        maximize: Whether to go up the gradient.
        eps_root: Added under the root, as in optax. It makes the run smoother in its hyperparameters.

    Returns:
        An `Optimizer`.

    >>> optimizer, weight = adam(0.1), torch.tensor([5.0, 0.0])
    >>> optimizer.update(weight, optimizer.init(weight))[0]
    tensor([-0.1000, -0.0000])
    """
    return _adam(False, lr, betas, eps, weight_decay, amsgrad, maximize, eps_root)


def adamw(
    lr: Any = 1e-3,
    betas: Any = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Any = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    eps_root: Scalar = 0.0,
) -> Optimizer:
    """Adam with a weight decay that bypasses the averages, as `torch.optim.AdamW`.

    Args:
        lr: A number, a tensor, a prefix tree of the parameters, or a function of the step, counted from 0.
        betas: How much is kept of the averages of the gradient and of its square.
        eps: Added to the root of the average square.
        weight_decay: Each step shrinks a parameter by `lr` times this. It takes any form that `lr` does.
        amsgrad: Whether to divide by the largest average square so far.
        maximize: Whether to go up the gradient.
        eps_root: Added under the root, as in optax. It makes the run smoother in its hyperparameters.

    Returns:
        An `Optimizer`.

    >>> optimizer, weight = adamw(0.1, weight_decay=0.5), torch.ones(1)
    >>> optimizer.update(0 * weight, optimizer.init(weight), weight)[0]
    tensor([-0.0500])
    """
    return _adam(True, lr, betas, eps, weight_decay, amsgrad, maximize, eps_root)


def rmsprop(
    lr: Any = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Any = 0.0,
    momentum: Scalar = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
    eps_root: Scalar = 0.0,
) -> Optimizer:
    """RMSprop, as `torch.optim.RMSprop`.

    Args:
        lr: A number, a tensor, a prefix tree of the parameters, or a function of the step, counted from 0.
        alpha: How much is kept of the average square of the gradient.
        eps: Added to the root of that average.
        weight_decay: The L2 penalty, in any form that `lr` takes.
        momentum: How much of the last velocity is kept.
        centered: Whether to divide by the gradient's standard deviation, and not by its root mean square.
        maximize: Whether to go up the gradient.
        eps_root: Added under the root. It makes the run smoother in its hyperparameters.

    Returns:
        An `Optimizer`.

    >>> optimizer, weight = rmsprop(0.1, alpha=0.75), torch.ones(1)
    >>> optimizer.update(weight, optimizer.init(weight))[0]
    tensor([-0.2000])
    """
    alpha, momentum = checked(alpha, "rmsprop: alpha"), checked(momentum, "rmsprop: momentum")
    eps, eps_root = checked(eps, "rmsprop: eps"), checked(eps_root, "rmsprop: eps_root")

    def rule(leaf: Leaf, moments: Moments) -> Tensor:
        gradient = _with_decay(leaf, maximize)
        moments["square_avg"] = squares = _averaged(moments["square_avg"], gradient * gradient, alpha)
        if centered:
            moments["grad_avg"] = mean = _averaged(moments["grad_avg"], gradient, alpha)
            squares = squares - mean * mean
        direction: Tensor = gradient / (root(squares, eps_root) + like(eps, gradient))
        if not is_off(momentum):
            moments["momentum_buffer"] = direction = (
                like(momentum, gradient) * moments["momentum_buffer"] + direction
            )
        return -leaf.lr * direction

    names = ["square_avg", *["grad_avg"] * bool(centered), *["momentum_buffer"] * (not is_off(momentum))]
    return leaf_by_leaf("rmsprop", rule, names, lr, weight_decay)
