"""Decides whether a run trains the routers' load-balancing loss, and with which weight."""

from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.model.hf.loading import model_spec_of
from ulysft.pretrained.model_config import Pretrained

_DEFAULT_WEIGHT = 0.001  # Most of Transformers' configs have this default.


def router_aux_loss_weight(config: Config, pretrained: Pretrained) -> float:
    """Resolve `train.router_aux_loss`, and refuse a model for which the loss is asked for but cannot be computed."""
    setting, text_config = config.train.router_aux_loss, pretrained.text_config
    model_spec = model_spec_of(config, pretrained)
    if setting == "auto":
        is_new = config.model.init == "random"
        configured = getattr(text_config, "router_aux_loss_coef", None)
        if getattr(text_config, "output_router_logits", False):
            weight = _DEFAULT_WEIGHT if configured is None else configured
            request = f"The config of {pretrained.name} sets output_router_logits, which"
        elif is_new and (model_spec.routers or model_spec.routings):
            # The configs of some finished models have a weight of zero, but new routers would then never balance.
            weight, request = configured or _DEFAULT_WEIGHT, "model.init=random"
        else:
            return 0.0
    else:
        weight, request = setting, f"train.router_aux_loss={setting:g}"

    router_sizes = {(router.experts, router.active) for router in model_spec.routers}
    if weight and len(router_sizes) != 1:
        reason = "its routers differ in their numbers of experts"
        hint = "To train without that loss, set train.router_aux_loss=0."
        if not router_sizes and not model_spec.routings:
            reason = "it has no routed experts"
        elif not router_sizes:
            reason = "this version of Transformers does not record its routers' logits"
            hint = f"Upgrade Transformers, whose newer versions record them for more models. {hint}"
        problem = f"{request} asks for the routers' load-balancing loss, but this model cannot have one: {reason}."
        raise UserError(problem, hint)
    return float(weight)
