"""Estimators for scikit-learn: NumPy in and out, computed in float64 on `device`."""

from torchparzen._extras import needs_extra

with needs_extra("sklearn"):
    from torchparzen.sklearn.classifier import ParzenClassifier
    from torchparzen.sklearn.kernel_density import KernelDensity
    from torchparzen.sklearn.neighbors_density import KNeighborsDensity
    from torchparzen.sklearn.outlier_detector import ParzenOutlierDetector
    from torchparzen.sklearn.regressor import ParzenRegressor

__all__ = [
    "KNeighborsDensity",
    "KernelDensity",
    "ParzenClassifier",
    "ParzenOutlierDetector",
    "ParzenRegressor",
]
