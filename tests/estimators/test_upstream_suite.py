import os
import subprocess
import sys
from pathlib import Path

TEST_DIRECTORY = Path(__file__).parent


def test_sklearn_svm_suite_has_only_expected_failures(tmp_path):
    modules = "sklearn.svm.tests.test_svm", "sklearn.svm.tests.test_sparse"
    options = "-q", "--tb=short", "--disable-warnings", "-p", "sklearn_swap_plugin", "-p", "no:cacheprovider"
    process_result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "--pyargs", *modules],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(TEST_DIRECTORY)},
        capture_output=True,
        text=True,
    )
    print(process_result.stdout, process_result.stderr)
    assert process_result.returncode == 0
    # Confirms that the plugin substituted the estimators.
    assert "differ by Vote ties" in process_result.stdout
