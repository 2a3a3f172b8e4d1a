"""scikit-learn-compatible estimators, backed by Margrave's solver and `Model`."""

from margrave.estimators.classifiers import SVC, NuSVC
from margrave.estimators.mercer import MercerCheck, check_mercer
from margrave.estimators.novelty import OneClassSVM
from margrave.estimators.regressors import SVR, NuSVR

__all__ = ["SVC", "SVR", "MercerCheck", "NuSVC", "NuSVR", "OneClassSVM", "check_mercer"]
