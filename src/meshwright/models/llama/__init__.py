"""The hand-tuned blocks of Llama and its relatives."""
