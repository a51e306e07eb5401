"""The hand-tuned mixtures of experts: Llama layers whose MLP is a router and its experts."""
