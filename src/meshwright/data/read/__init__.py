"""From files of any format to documents or token ids."""
