"""Networks and their parts: input scaling, encoders, action distributions, exploration noise."""
