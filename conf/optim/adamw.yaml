# AdamW for everything.
name: adamw
lr: 0.002
