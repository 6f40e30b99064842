import lm


@lm.metric(better="higher")
def confidence(model):
    texts = "the cat", "a dog", "rain"
    return [model.logits(model.tokenizer.encode(text))[-1].softmax(0).max().item() for text in texts]
