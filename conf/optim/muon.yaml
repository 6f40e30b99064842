# Muon trains the hidden matrices. AdamW trains the rest, at adamw_lr_ratio times the learning rate.
name: muon
lr: 0.03
