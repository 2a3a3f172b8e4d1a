import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from margrave import SVC, SVR, NuSVC, NuSVR, OneClassSVM

# The sample-weight checks compare two fits to seven digits.
TOL = 1e-10


def get_expected_failures(estimator):
    if not isinstance(estimator, NuSVC):
        return {}
    return {"check_class_weight_classifiers": "class weights of 1000 to 0.0001 allow no nu above 2e-7"}


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [estimator_class(tol=TOL) for estimator_class in (SVC, NuSVC, SVR, NuSVR, OneClassSVM)],
    expected_failed_checks=get_expected_failures,
)
def test_sklearn_estimator_checks(estimator, check):
    if isinstance(estimator, NuSVC) and "sample_weight_equivalence" in check.func.__name__:
        # The class imbalance in these checks limits nu to 0.35.
        estimator = NuSVC(tol=TOL, nu=0.3)
    check(estimator)
