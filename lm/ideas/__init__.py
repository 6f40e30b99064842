"""The user's own ideas and optimizers: declaring, finding, applying and checking them."""
