"""Gives CUDA tensors their values on the stub, whose kernels do not run.

Each operation runs twice. Its CUDA form checks the arguments and allocates the results, as it does on a GPU. Its CPU
form then fills those results in, which it can because the stub's device memory is host memory.
"""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.cuda.stub.triton_values import compute_triton_kernels_in_torch
from tests.mixers.contracts import Aten

aten = torch.ops.aten

# These compute nothing, or only copy memory, which the stub does by itself.
_NEED_NO_VALUES = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_", "lift_fresh"),
    *("_unsafe_view", "unsafe_split", "unsafe_chunk", "is_same_size", "_has_compatible_shallow_copy_type"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_fused_sdp_choice"),
}
# The CUDA forms of these read back what a kernel has computed, so only their CPU forms can run.
_READ_BACK = {
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"),
    *("equal", "allclose", "_assert_async"),
}
_ATTENTION_KERNELS = Aten()  # The GPU's attention kernels have no CPU forms, so their contracts stand in.


def compute_on_cpu_from_now_on():
    """Turn the values on in this thread, and in every thread that starts later."""
    ComputeOnCpu().__enter__()
    compute_triton_kernels_in_torch()
    run_thread = threading.Thread._bootstrap_inner

    def run_thread_with_values(thread):
        torch._C._push_on_torch_dispatch_stack(ComputeOnCpu())
        try:
            run_thread(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = run_thread_with_values
    # Printing a tensor suspends all dispatch modes, and would then read results that no kernel has written.
    torch._tensor_str._str = lambda tensor, **_: f"tensor of shape {tuple(tensor.shape)}"


class ComputeOnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(tensor_type.__name__ == "Float8TrainingTensor" for tensor_type in types):
            return NotImplemented  # torchao turns this into operations on plain tensors, which come back here.
        if operation is aten.contiguous.default and not args[0].is_contiguous():
            # From inside such a tensor's own dispatch, this arrives whole, and would be taken for a view.
            operation, kwargs = aten.clone.default, {"memory_format": torch.contiguous_format}
        if not _needs_values(operation, tree_leaves((args, kwargs))):
            return operation(*args, **kwargs)

        cpu_args, cpu_kwargs = tree_map(_on_cpu, (list(args), kwargs))
        if cpu_kwargs.get("pin_memory"):
            cpu_kwargs["pin_memory"] = False
        if _reads_back(operation, args):
            result = operation(*cpu_args, **cpu_kwargs)
            return args[0] if operation._schema.is_mutable else tree_map(_to_cuda, result)

        # The CUDA form may fill or copy into the tensors that it changes, so the CPU form works on copies of them.
        changed = []
        for position, argument in enumerate(operation._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given, copies, key = (
                    (kwargs, cpu_kwargs, argument.name) if argument.name in kwargs else (args, cpu_args, position)
                )
                copies[key] = tree_map(_clone, copies[key])
                changed += zip(tree_leaves(given[key]), tree_leaves(copies[key]), strict=True)
        values = _compute(operation, cpu_args, cpu_kwargs)
        result = operation(*args, **kwargs)
        for target, value in changed or zip(tree_leaves(result), tree_leaves(values), strict=False):
            if isinstance(target, torch.Tensor) and value is not None and target.numel():
                assert target.shape == value.shape, f"{operation}: {target.shape} on CUDA, {value.shape} on the CPU"
                _on_cpu(target).copy_(value)
        return result


def _needs_values(operation, arguments):
    only_changes_layout = operation.is_view or torch.Tag.inplace_view in operation.tags
    if operation.namespace != "aten" or only_changes_layout or operation._opname in _NEED_NO_VALUES:
        return False
    devices = [getattr(argument, "device", argument) for argument in arguments]
    kinds = {device.type for device in devices if isinstance(device, torch.device)}
    return "cuda" in kinds and ("meta" not in kinds or operation._opname.endswith("_like"))


def _reads_back(operation, args):
    if operation._opname in ("index", "index_put_", "_index_put_impl_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operation._opname in _READ_BACK


def _compute(operation, args, kwargs):
    """Return the operation's results for arguments on the CPU."""
    if operation is aten.mm.dtype:
        return args[0].float() @ args[1].float()
    if operation is aten.addmm.dtype_out:
        return kwargs["out"].copy_(torch.addmm(*(matrix.float() for matrix in args[:3])))
    if operation is aten._scaled_mm.default:  # Not every CPU has a kernel for FP8.
        left, right, left_scale, right_scale = args[:4]
        return (left.float() * left_scale) @ (right.float() * right_scale)
    if operation._opname == "histc":  # Only the CUDA form takes integers.
        return operation(args[0].float(), *args[1:], **kwargs)
    if operation._opname == "_scaled_dot_product_flash_attention":  # Only generation uses it, with no backward pass.
        return aten._scaled_dot_product_flash_attention_for_cpu(*args[:5], **kwargs)
    if operation._opname == "_scaled_dot_product_efficient_attention" and args[3] is not None:
        # Only generation passes a mask, for a batch of prompts with different lengths. It has no backward pass either.
        query, key, value, mask = args[:4]
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, **kwargs)[:1]
    if "attention" in operation._opname:
        positional = [argument for argument in operation._schema.arguments if not argument.kwarg_only]
        defaults = [argument.default_value for argument in positional[len(args) :]]
        return getattr(_ATTENTION_KERNELS, operation._opname)(*args, *defaults, **kwargs)
    return operation(*args, **kwargs)


def _on_cpu(value):
    """Return the CPU's counterpart of an argument. For a CUDA tensor, that is a view of the same memory."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    # DeepSpeed replaces `torch.empty` while it loads a model, so the operator is called directly.
    view = aten.empty.memory_format(value.shape if value.numel() == 0 else [0], dtype=value.dtype)
    if value.numel() == 0:
        return view
    storage = value.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    view.set_(shared, value.storage_offset(), value.shape, value.stride())
    # A complex conjugate is only a flag on the tensor. The backward pass of Llama 4's RoPE has one.
    torch._C._set_conj(view, value.is_conj())
    return view


def _to_cuda(value):
    return value.contiguous().cuda() if isinstance(value, torch.Tensor) else value


def _clone(value):
    return value.clone() if isinstance(value, torch.Tensor) else value
