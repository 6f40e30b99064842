# For train.init_from: AdamW at a rate that keeps what the model has learnt.
name: adamw
lr: 0.0003
betas: [0.9, 0.95]
weight_decay: 0.0
