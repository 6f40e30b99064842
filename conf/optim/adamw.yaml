# AdamW for everything.
name: adamw
lr: 0.002
betas: [0.9, 0.95]
