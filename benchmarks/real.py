"""The default fit against SciPy's rule and a Gaussian mixture, on unseen rows of real data."""

import numpy as np
from plotnine import data as ggplot
from scipy.stats import gaussian_kde
from sklearn import datasets
from sklearn.mixture import GaussianMixture

import torchparzen as tp
from benchmarks.data import load
from benchmarks.timing import row, table

SPLITS, MOST_TRAINING_ROWS = 10, 800


def tuning_sets():
    """The sets on which the fit's constants were chosen."""
    diamonds, fair = ggplot.diamonds, load("fair")
    return {
        "Old Faithful": ggplot.faithful,
        "iris": datasets.load_iris().data,
        "penguins": ggplot.penguins.select_dtypes("number").drop(columns="year"),
        "wine": datasets.load_wine().data,
        "breast cancer": datasets.load_breast_cancer().data,
        "diamonds: carat, depth, table, price": diamonds[["carat", "depth", "table", "price"]],
        "diamonds: x, y, z": diamonds[["x", "y", "z"]],
        "diamonds: price": diamonds[["price"]],
        "affairs: age, years, time (mostly zeros)": fair[["age", "yrs_married", "affairs"]],
        "affairs: time": fair[["affairs"]],
        "Midwest: area, population, density": ggplot.midwest[["area", "poptotal", "popdensity"]],
        "mammals' brain and body weights": ggplot.msleep[["brainwt", "bodywt"]],
        "Linnerud's exercises": np.hstack(datasets.load_linnerud(return_X_y=True)),
        "Longley's economy": load("longley"),
        "fertility, 30 countries": load("fertility").loc[:, "1960":"2010"].dropna()[:30],
    }


def other_sets():
    health, homes = load("randhie"), ggplot.txhousing
    return {
        "diabetes": datasets.load_diabetes(scaled=False).data,
        "digits, 40 images": datasets.load_digits().data[:40, 17:47],
        "a photograph's colours": datasets.load_sample_image("china.jpg").reshape(-1, 3),
        "Texas housing": homes[["sales", "volume", "median", "listings", "inventory"]],
        "fuel economy (recurring values)": ggplot.mpg[["displ", "cty", "hwy"]],
        "mtcars": ggplot.mtcars.select_dtypes("number"),
        "US economy": ggplot.economics.select_dtypes("number"),
        "named colours": ggplot.luv_colours[["L", "u", "v"]],
        "page views": ggplot.pageviews[["pageviews"]],
        "doctor visits (mostly small counts)": health[["mdvis", "lpi", "disea"]],
        "voters: town size, age, income": load("anes96")[["popul", "age", "income"]],
        "Engel's food budgets": load("engel"),
        "cancer by county (heavy tails)": load("cancer"),
        "Grunfeld's investments": load("grunfeld")[["invest", "value", "capital"]],
        "credit cards": load("ccard")[["AVGEXP", "AGE", "INCOME"]],
        "strikes": load("strikes"),
        "state crime": load("statecrime"),
        "stack loss": load("stackloss"),
        "schools": load("star98").iloc[:, :14],
        "travel modes": load("modechoice")[["ttme", "invc", "invt", "gc"]],
        "congressional committees": load("committee"),
        "Scottish votes": load("scotland").iloc[:, :7],
        "heart transplants": load("heart")[["survival", "age"]],
        "meat production": ggplot.meat[["beef", "veal", "pork", "broilers"]],
        "sunspots": load("sunspots")[["SUNACTIVITY"]],
        "El Niño, 12 years": load("elnino").loc[:11, "JAN":"DEC"],
    }


def rounding_step(values):
    """The median gap between distinct values, if any value recurs."""
    distinct = np.unique(values.round(9))
    return np.median(np.diff(distinct)) if 1 < len(distinct) < len(values) else 0.0


def scipy_score(train, test):
    try:
        return gaussian_kde(train.T).logpdf(test.T).mean()
    except np.linalg.LinAlgError, ValueError:  # it refuses a singular covariance
        return np.nan


def mixture_score(train, test):
    """Of the Gaussian mixture whose size has the best BIC."""
    unit = train.std(0)
    sizes = [size for size in (1, 2, 3, 5, 8, 12) if size <= len(train)]
    mixtures = [GaussianMixture(size, random_state=0).fit(train / unit) for size in sizes]
    best = min(mixtures, key=lambda mixture: mixture.bic(train / unit))
    return best.score(test / unit) - np.log(unit).sum()


def our_score(train, test, **options):
    fit = tp.learn_bandwidth(train, **options)
    return tp.log_density(test, train, fit).mean().item()


def splits(data):
    """Training rows, the same spread over their rounding cells, and test rows spread likewise."""
    data = np.asarray(data, float)
    data = data[np.isfinite(data).all(1)]
    data = data[:, data.std(0) > 0]
    steps = np.array([rounding_step(column) for column in data.T])
    for seed in range(SPLITS):
        random = np.random.default_rng(seed)
        rows = random.permutation(data)[: 4 * MOST_TRAINING_ROWS]
        spread = rows + (random.random(rows.shape) - 0.5) * steps
        n = min(MOST_TRAINING_ROWS, len(rows) * 3 // 4)
        yield rows[:n], spread[:n], spread[n:]


def compare(title, sets):
    table(title, "Data", "Training rows", "SciPy", "Mixture", "diagonal", "default")
    leads = []
    for name, data in sets.items():
        found = []
        for train, spread, test in splits(data):
            rivals = [scipy_score(train, test), mixture_score(spread, test)]
            found.append(
                [*rivals, our_score(train, test, structure="diagonal"), our_score(train, test)]
            )
        scores = np.mean(found, 0)
        leads.append(scores[-1] - scores[:2])
        cells = (
            "fails" if np.isnan(x) else f"{x:,.2f}" if x > -1e4 else f"{x:.0e}" for x in scores
        )
        row(name, "{} × {}".format(*train.shape), *cells)
    print()
    for rival, lead in zip(("SciPy", "the mixture"), np.transpose(leads), strict=True):
        lead = lead[~np.isnan(lead)]
        print(
            f"Against {rival}: ahead on {(lead > 0).sum()} of {len(lead)}, by "
            f"{np.median(lead):.2f} in the median and {lead.min():.2f} at least."
        )


def main():
    compare("Mean log density of unseen rows: sets that the fit was tuned on", tuning_sets())
    compare("Sets that it was not tuned on", other_sets())
