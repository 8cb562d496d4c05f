"""How a module runs under Lightning's Trainer. All uses of Lightning's private names are here."""
