"""Draw the README's picture, from the model of its example."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS_DIRECTORY = Path(__file__).parent

example: dict = {}
readme = (DOCS_DIRECTORY.parent / "README.md").read_text(encoding="utf-8")
exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], example)
figure, (effect_ax, criterion_ax) = pyplot.subplots(1, 2, figsize=(10.5, 3.8), layout="constrained")
example["result"].plot_effect("college", ax=effect_ax)
example["model"].sweep(bins=range(1, 9)).plot(ax=criterion_ax)
figure.savefig(DOCS_DIRECTORY / "images/overview.png", dpi=110)
