"""Each way of fitting: from a design, through `inference`, to a result, with its option checks and warnings."""
