# AdamW for everything.
name: adamw
lr: null  # its own default
