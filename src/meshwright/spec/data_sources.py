"""What `data.train` and `data.validation` may name."""

from meshwright.spec.values import Text

DataSources = Text
