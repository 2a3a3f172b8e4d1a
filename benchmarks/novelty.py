"""Compare novelty detection with scikit-learn's detectors, by ROC AUC and false positive rate.

    python -m benchmarks.novelty DIRECTORY [DIRECTORY ...]

Each DIRECTORY holds train.csv and test.csv, optionally compressed, with numeric columns and `target`. Every
label except the most frequent is an anomaly. The unlabeled training data has the normal rows and at most one
anomaly per 40 of them.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

import margrave

NU, MAX_ROWS = 0.05, 10_000


def compare_detectors(data_directory: Path) -> str:
    train, test = (
        pd.read_csv(next(data_directory.glob(f"{split_name}.csv*"))) for split_name in ("train", "test")
    )
    train = train.sample(min(len(train), MAX_ROWS), random_state=0)
    normal_label = train.target.mode()[0]
    normal_rows = train[train.target == normal_label]
    X_train = pd.concat([normal_rows, train[train.target != normal_label].head(len(normal_rows) // 40)]).drop(
        columns="target"
    )
    X_test, is_anomaly = test.drop(columns="target"), (test.target != normal_label).to_numpy()
    decisions = [
        margrave.train(X_train.to_numpy(), task="novelty", nu=NU).decision(X_test.to_numpy()),
        make_pipeline(StandardScaler(), OneClassSVM(nu=NU)).fit(X_train).decision_function(X_test),
        IsolationForest(contamination=NU, random_state=0).fit(X_train).decision_function(X_test),
    ]
    cells = [
        f"{roc_auc_score(is_anomaly, -scores):.3f}, {np.mean(scores[~is_anomaly] < 0):.1%}"
        for scores in decisions
    ]
    return f"| {data_directory.name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    print("| data | Margrave | OneClassSVM | IsolationForest |\n|---|---|---|---|")
    for directory in parser.parse_args().directories:
        print(compare_detectors(directory), flush=True)
