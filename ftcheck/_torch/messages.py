"""Words from torch's error messages, for the errors that have no class of their own."""

HOOKS_REFUSED = "don't yet support saved tensor hooks"  # torch.func.grad, beside any hooks
NO_SETUP_CONTEXT = "must override the setup_context"  # a custom Function under a transform
REQUIRES_GRAD_REFUSED = "attempting to call Tensor.requires_grad_"
CAPTURED_TENSOR_WRITTEN = "mutate a captured Tensor"
BATCHED_BATCH_NORM = "Batch norm got a batched tensor as input"
RANDOM_UNDER_VMAP = "called random operation"
NO_FORWARD_DERIVATIVE = "forward AD"
NO_NUMPY = ".numpy() is not supported"  # of a fake tensor
ARMED_IN_A_LOOP = "at::parallel_for is forbidden"  # a kernel asked to write to a copy-on-write storage
MODIFIED_IN_PLACE = "modified by an inplace operation"  # a saved tensor
NO_STORAGE = "Cannot access storage of"  # a transform's wrapper, which the engine tries to record on a stream
NO_DATA_POINTER = "Cannot access data pointer"  # of a transform's wrapper
NO_STRIDES = "do not have strides"  # a CSR tensor that a transform wraps
ESCAPED_VMAP = "escaped"  # a batched tensor that is used after its vmap
BRANCH_UNDER_VMAP = "data-dependent control flow"
NO_TANGENT_FOR_A_DTENSOR = "_has_same_storage_numel.default does not have a sharding strategy"
