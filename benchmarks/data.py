"""Real tables that come with plotnine and statsmodels."""

from plotnine import data as ggplot
from statsmodels import datasets


def load(name):
    if hasattr(ggplot, name):
        return getattr(ggplot, name)
    return getattr(datasets, name).load_pandas().data
