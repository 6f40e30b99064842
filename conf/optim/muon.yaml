# Muon for the hidden matrices; AdamW, at adamw_lr_ratio times the rate, for the rest.
name: muon
lr: 0.03
