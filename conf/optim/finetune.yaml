# For train.init_from: AdamW at a learning rate that is lower the larger that model is.
name: adamw
lr: ${fine_tuning_rate:}
betas: [0.9, 0.95]
weight_decay: 0.0
