import lm


@lm.idea
def weight_average(model: lm.Model, span: float = 0.1) -> None:
    """Keep a moving average of the weights, over about this share of the steps so far."""
    if not 0 < span <= 1:
        raise lm.UserError(f"ideas.weight_average.span={span} is not valid: it must be above 0 and at most 1.")
    model.average_weights(lambda step, progress: min(1, 1 / (span * step)))
