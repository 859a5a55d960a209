"""Translates the loss of a DPO recipe. Axolotl uses TRL's trainer for DPO, so only the names of the keys differ."""

from ulysft.recipes.translation import RecipeSection

_PREFERENCE_LOSSES = ("sigmoid", "ipo")


def translate_dpo_loss(recipe: RecipeSection, losses_key: str, weights_key: str) -> None:
    """Translate a list of losses with their weights. ulysft has one preference loss, and an optional supervised one."""
    recipe.copy("rpo_alpha", "dpo.sft_weight", float)
    losses = recipe.get(losses_key, str | list[str]) or []
    if isinstance(losses, str):
        losses = [losses]
    if not losses:
        return
    weights = recipe.get(weights_key, list[float]) or [1.0] * len(losses)
    if len(weights) != len(losses):
        recipe.refuse(weights_key, f"Its length differs from that of {losses_key}.", "Give each loss one weight.")
        weights = [1.0] * len(losses)

    weight_by_loss = dict(zip(losses, weights, strict=True))
    if sft_weight := weight_by_loss.pop("sft", None):
        recipe.translate(losses_key, "dpo.sft_weight", sft_weight)
    if len(weight_by_loss) != 1 or not weight_by_loss.keys() <= set(_PREFERENCE_LOSSES):
        reason = f"ulysft cannot train with the loss {' + '.join(losses)}."
        recipe.refuse(losses_key, reason, "Use either sigmoid or ipo, to which you can add sft.")
        return
    loss, weight = weight_by_loss.popitem()
    recipe.translate(losses_key, "dpo.loss", loss)
    if weight != 1:
        reason = "The preference loss always has a weight of 1 in ulysft."
        recipe.refuse(weights_key, reason, f"Divide all weights by {weight:g}.")
