"""Translation of a formula and a table into a `Problem`, in NumPy. All validation of data values is here."""
