import torch

import lm


@lm.idea
def input_noise(model: lm.Model, rate: float = 0.1) -> None:
    """Replace some input tokens by others of the batch, so that a repeated text never looks the same twice."""
    if not 0 <= rate < 1:
        raise lm.UserError(f"ideas.input_noise.rate={rate} is not valid: it must be at least 0 and below 1.")

    def edit(batch: lm.Batch, context: lm.Context) -> lm.Batch:
        others = batch.inputs.flatten()[torch.randint_like(batch.inputs, batch.inputs.numel())]
        return batch.replace(inputs=torch.where(torch.rand_like(batch.weights) < rate, others, batch.inputs))

    model.edit_batch(edit)
